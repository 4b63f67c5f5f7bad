"""One module for each command: it checks the inputs, loads the model, runs, and sums up."""
