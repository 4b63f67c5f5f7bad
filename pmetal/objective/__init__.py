"""Scored groups in, a loss out. Pure functions."""
