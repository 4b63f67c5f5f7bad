"""Whether each algorithm and fast path learns, and from how many samples."""
