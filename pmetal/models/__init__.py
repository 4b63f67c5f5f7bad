"""Loading a model, and running it as a policy."""
