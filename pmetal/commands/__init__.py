"""One module for each command, which checks its inputs, loads the model, runs, and sums up."""
