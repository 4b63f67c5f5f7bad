"""Groups in, scored groups out."""
