"""What a run tells its user: logs, the live display, reports and trackers."""
