"""Measures how much of an adapter's update survives the rounding of fused weights."""

import math
import typing

import mlx.core as mx


class Rounding:
    """Sums the rounding errors and the updates of the adapted tensors."""

    def __init__(self) -> None:
        self._error = self._update = 0.0

    def add(self, stored: mx.array, exact: mx.array, update: mx.array) -> None:
        self._error += typing.cast(float, mx.square(stored - exact).sum().item())
        self._update += typing.cast(float, mx.square(update).sum().item())

    @property
    def kept(self) -> float:
        """1 - |stored - exact| / |exact - base|, or 0 if the error is larger than the update."""
        return max(0.0, 1 - math.sqrt(self._error / self._update)) if self._update else 1.0
