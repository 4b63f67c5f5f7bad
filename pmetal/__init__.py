"""Teach language and vision models to reason by reinforcement learning, with MLX."""

import importlib
from typing import TYPE_CHECKING

from pmetal import blas
from pmetal.errors import InputError, Interrupted, PmetalError, RunError

__all__ = [
    "InputError",
    "Interrupted",
    "PmetalError",
    "RunError",
    "evaluate",
    "export_run",
    "grpo",
    "train",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from pmetal.api import evaluate, export_run, grpo, train
else:  # every command and worker imports this package, so the functions load at first use

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'pmetal' has no attribute {name!r}")
        return getattr(importlib.import_module("pmetal.api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


blas.load()  # here, because it has to come before the first import of MLX
