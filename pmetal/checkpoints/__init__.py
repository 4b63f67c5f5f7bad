"""A run's folder: its checkpoints, its trained weights, and resuming from them."""
