"""Estimates what a decode pass takes, from the passes that the engine has timed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_PRIOR_RATIO = 16  # of a pass's fixed cost to one row's


@dataclass(frozen=True)
class PassCost:
    """A pass takes `fixed + each * rows` seconds, or more from some row counts on."""

    fixed: float
    each: float
    extra: dict[int, float]  # a GPU's time rises in steps, as MLX changes kernels

    def seconds(self, rows: int) -> float:
        step = max((extra for size, extra in self.extra.items() if size <= rows), default=0.0)
        return self.fixed + self.each * rows + step


def fit_cost(passes: Sequence[tuple[int, float]]) -> PassCost:
    """Fits the rows and seconds of one or more passes."""
    rows, seconds = np.array(passes).T
    size, time = rows.mean(), seconds.mean()
    prior, doubt = time / (_PRIOR_RATIO + size), (size / 2) ** 2
    spread = rows - size
    each = (spread @ (seconds - time) + doubt * prior) / (spread @ spread + doubt)
    each = min(max(each, prior / 8), time / size)
    # One more pass with no residual is counted, so that a single slow pass has half the say.
    counts = np.bincount(rows.astype(int))
    sums = np.bincount(rows.astype(int), seconds - time - each * spread)
    extra = {int(n): float(sums[n] / (counts[n] + 1)) for n in np.flatnonzero(sums > 0)}
    return PassCost(float(time - each * size), float(each), extra)
