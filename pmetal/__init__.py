"""Teach language and vision models to reason by reinforcement learning, with MLX."""

from pmetal import blas

__version__ = "0.1.0"

blas.load()  # here, because it has to come before the first import of MLX
