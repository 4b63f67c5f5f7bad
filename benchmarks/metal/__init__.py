"""Counts what a step would cost on a Mac's GPU, on any machine. See docs/metal-meter.md."""

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
