"""Computes advantages: how much better each completion scored than the rest of its group."""

import statistics
from collections.abc import Sequence

from pmetal.records import ScoredGroup

_TOLERANCE = 1e-12  # a smaller relative difference is only the rounding of a weighted sum
_HUGE = 2.0**512


def advantages(totals: Sequence[float | None], scale: bool = True) -> list[float | None]:
    """Returns reward - mean, divided by (sample standard deviation + 1e-4) if `scale` is set.

    A reward of None is left out of both statistics, and its advantage is None.
    """
    known = [total for total in totals if total is not None]
    if not has_spread(known):
        return [None if total is None else 0.0 for total in totals]
    # Rewards near the largest float are measured in a larger unit, so that no sum overflows.
    unit = _HUGE if max(map(abs, known)) > _HUGE else 1.0
    known = [total / unit for total in known]
    mean = statistics.fmean(known)
    divisor = statistics.stdev(known) + 1e-4 / unit if scale else 1.0 / unit
    return [None if total is None else (total / unit - mean) / divisor for total in totals]


def has_spread(values: Sequence[float | None]) -> bool:
    """Tells whether the values that are not None differ by more than rounding."""
    known = [value for value in values if value is not None]
    return bool(known) and max(known) - min(known) > _TOLERANCE * max(map(abs, known))


def has_reward_variance(scored: ScoredGroup) -> bool:
    """Tells whether the task's rewards differ in the group. Length and format do not count."""
    return has_spread([score.task_total for score in scored.scores if score.total is not None])


def is_informative(scored: ScoredGroup) -> bool:
    """Tells whether DAPO's dynamic sampling keeps the group: it has right and wrong answers.

    Without `accuracy`, it must have reward variance.
    """
    accuracies = [score.terms.get("accuracy") for score in scored.scores if score.total is not None]
    if any(accuracy is not None for accuracy in accuracies):
        return has_spread(accuracies)
    return has_reward_variance(scored)
