"""How much better than its group each completion did."""

import statistics
from collections.abc import Sequence

from pmetal.records import ScoredGroup

_TIE = 1e-12  # relative; a smaller spread is the rounding of a weighted sum


def advantages(totals: Sequence[float | None], scale: bool = True) -> list[float | None]:
    """(reward - mean) / (sample deviation + 1e-4). `None` stays `None`, and counts for nothing."""
    known = [total for total in totals if total is not None]
    if not has_spread(known):
        return [None if total is None else 0.0 for total in totals]
    mean = statistics.fmean(known)
    divisor = statistics.stdev(known) + 1e-4 if scale else 1.0
    return [None if total is None else (total - mean) / divisor for total in totals]


def has_spread(values: Sequence[float | None]) -> bool:
    known = [value for value in values if value is not None]
    return bool(known) and max(known) - min(known) > _TIE * max(map(abs, known))


def is_informative(scored: ScoredGroup) -> bool:
    """DAPO's filter: some right and some wrong. Without `accuracy`, unequal rewards."""
    counted = [score for score in scored.scores if score.total is not None]
    accuracies = [score.terms.get("accuracy") for score in counted]
    if any(accuracy is not None for accuracy in accuracies):
        return has_spread(accuracies)
    return has_spread([score.total for score in counted])
