"""Scores groups of completions with built-in rewards, users' functions and reward models."""
