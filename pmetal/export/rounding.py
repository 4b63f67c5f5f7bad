"""Measures how much of training's update survives the rounding of an export's weights."""

import math
import typing
from pathlib import Path

import mlx.core as mx

from pmetal.errors import InputError
from pmetal.export.fusing import read_fusion
from pmetal.export.loaded import read_as_loaded


class Rounding:
    """Sums the rounding errors and the updates of the adapted tensors.

    A whole model has no adapter. Given its `squared_distance` from its base, every tensor counts.
    """

    def __init__(self, whole_update: float | None = None) -> None:
        self._is_whole = whole_update is not None
        self._error, self._update = 0.0, whole_update or 0.0

    def counts(self, update: mx.array | None) -> bool:
        return self._is_whole or update is not None

    def add(self, stored: mx.array, exact: mx.array, update: mx.array | None) -> None:
        self._error += _squared_norm(stored - exact)
        self._update += 0.0 if update is None else _squared_norm(update)

    @property
    def kept(self) -> float:
        """1 - |stored - exact| / |exact - base|, or 0 if the error is larger than the update."""
        return max(0.0, 1 - math.sqrt(self._error / self._update)) if self._update else 1.0


def squared_distance(model: Path, base: Path, *, qlora: bool) -> float:
    """Between two models' weights. With `qlora`, the base is rounded as it was in training."""
    sources = (model, False), (base, qlora)
    fusions = [read_fusion(folder, None, for_hub=False, qlora=q) for folder, q in sources]
    if fusions[0].is_mlx != fusions[1].is_mlx:  # loading gives both the same layout
        try:
            fusions = [read_as_loaded(folder, None, qlora=q)[1] for folder, q in sources]
        except ValueError:  # mlx-lm lacks some vision models
            raise InputError(f"{base} stores its tensors under other names.") from None
    trained, start = (fusion.base for fusion in fusions)
    if any(name not in start or start[name].shape != t.shape for name, t in trained.items()):
        raise InputError(f"{base} has other layers than the model that is exported.")
    return sum(_squared_norm(trained.pop(name) - start.pop(name)) for name in list(trained))


def _squared_norm(tensor: mx.array) -> float:
    return typing.cast(float, mx.square(tensor).sum().item())
