"""Puts pmetal's SwiGLU in place of the one that mlx-lm's and mlx-vlm's layers share."""

import contextlib
import sys
from collections.abc import Iterator

import mlx.nn as nn

from pmetal.ops import cpu
from pmetal.ops.swiglu import swiglu

_ORIGINS = ("mlx_lm.models.activations", "mlx_vlm.models.activations")


class Gates:
    """The Python modules in which a model's layers look up the shared `swiglu`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        shared = [sys.modules[name].swiglu for name in _ORIGINS if name in sys.modules]
        names = {type(layer).__module__ for layer in model.modules()}
        scopes = [vars(sys.modules[name]) for name in names if name in sys.modules]
        self._users = [(s, s["swiglu"]) for s in scopes if s.get("swiglu") in shared]

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        """Does nothing on a GPU outside training, where the libraries' own is one launch."""
        users = self._users if self._model.training or cpu.in_use() else []
        for scope, _ in users:
            scope["swiglu"] = swiglu
        try:
            yield
        finally:
            for scope, original in users:
                scope["swiglu"] = original
