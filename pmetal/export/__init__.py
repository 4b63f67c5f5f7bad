"""Writes a run as a PEFT adapter or a fused model, and uploads it."""
