"""Samples and scores groups of completions, for a dataset's rows or a task app's seeds."""
