"""Reports on a run: its logs, the live display, `pmetal report` and experiment trackers."""
