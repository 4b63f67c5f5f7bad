"""Intervals and tests. Samples of one problem are correlated, so the unit is the problem."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

LEVEL = 0.05  # intervals are at 95%
_STEPS = 128
_PERMUTATIONS = 999
_Z = statistics.NormalDist().inv_cdf(1 - LEVEL / 2)


def interval(accuracies: Sequence[float], samples: int) -> tuple[float, float]:
    """Returns Wilson's interval for the mean of the problems' accuracies over `samples` tries.

    Its n is the number of independent tries that would vary as much: between the number of
    problems, if each is always right or always wrong, and the number of samples.
    """
    p, spread = statistics.fmean(accuracies), statistics.pvariance(accuracies)
    ceiling = p * (1 - p)
    n = len(accuracies) * (ceiling / max(spread, ceiling / samples) if ceiling else 1)
    centre, scale = p + _Z**2 / (2 * n), 1 + _Z**2 / n
    reach = _Z * math.sqrt(ceiling / n + _Z**2 / (4 * n**2))
    return (centre - reach) / scale if p > 0 else 0.0, (centre + reach) / scale if p < 1 else 1.0


def mean_interval(means: Sequence[float]) -> tuple[float, float] | None:
    """Student's interval for the mean of rewards on any scale. One problem gives none."""
    if (freedom := len(means) - 1) < 1:
        return None
    error = statistics.stdev(means) / math.sqrt(len(means))
    return _t_interval(statistics.mean(means), error, freedom)


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Student's interval for the second mean less the first, of two samples of one size."""
    error = math.hypot(statistics.stdev(first), statistics.stdev(second)) / math.sqrt(len(first))
    # These degrees of freedom are enough even if the two variances differ.
    return _t_interval(statistics.mean(second) - statistics.mean(first), error, len(first) - 1)


def _t_interval(centre: float, error: float, freedom: int) -> tuple[float, float]:
    reach = _t_quantile(freedom) * error
    return centre - reach, centre + reach


@functools.cache
def _t_quantile(freedom: int) -> float:
    import mpmath

    def tails(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)

    return float(mpmath.findroot(lambda t: tails(t) - LEVEL, (1.9, 13), solver="anderson"))


def permutation_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns how often two means would differ as much, if the values were dealt at random."""
    values, random = np.array([*first, *second]), np.random.default_rng(0)
    values -= values.mean()  # so that the first side's sum measures the difference
    rows = max(1, 2**20 // len(values))  # of permutations that are held at once
    sizes = np.diff([*range(0, _PERMUTATIONS, rows), _PERMUTATIONS])
    dealt = (random.permuted(np.tile(values, (size, 1)), axis=1) for size in sizes)
    sums = np.concatenate([block[:, : len(first)].sum(1) for block in dealt])
    as_large = np.abs(sums) >= abs(values[: len(first)].sum()) - 1e-9 * np.abs(values).max()
    return (1 + int(as_large.sum())) / (1 + _PERMUTATIONS)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a right one."""
    k = min(k, samples)
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def paired_p_value(gains: Sequence[float]) -> float:
    """Returns the two-sided p-value of the differences in each problem's score.

    This is the exact sign-flip test. With one sample a problem it is McNemar's. Gains that
    are not small whole numbers are first rounded to a 128th of the largest.
    """
    largest = max(map(abs, gains), default=0)
    if (
        largest > _STEPS
        or not np.allclose(gains, np.round(gains), rtol=0, atol=1e-9)
        or 0 < largest < 0.5
    ):
        gains = [gain / largest * _STEPS for gain in gains]
    steps = [round(gain) for gain in gains]
    chances = np.ones(1)  # of each sum of the sizes that come out as gains
    for size in filter(None, map(abs, steps)):
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    totals = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return min(1.0, float(chances[np.abs(totals) >= abs(sum(steps))].sum()))
