"""Plans a run's memory before anything is allocated."""
