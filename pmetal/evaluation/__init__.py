"""Measures a policy on held-out problems."""
