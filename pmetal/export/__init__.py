"""Writes a run as an adapter or a fused model, for other programs, and uploads it."""
