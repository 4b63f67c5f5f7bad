"""Data-parallel training: one run on several processes, each of which is a rank."""
