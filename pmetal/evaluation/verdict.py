"""Decides whether a run improved the model, and says so in a sentence.

Held-out problems are compared before and after training. Without them, the problems that the run
drew for the first time serve, since it had not trained on them either: its early ones are compared
with its late ones. Once problems come again, the latest scores must bear that comparison out.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pmetal.evaluation.figures import Measure
from pmetal.evaluation.stats import (
    LEVEL,
    difference_interval,
    mean_interval,
    paired_p_value,
    permutation_p_value,
)
from pmetal.records import ProblemScore

LATEST_DRAWS = 128  # that are kept, of the scores of problems that came again
_FEWEST = 8  # problems on each side of a comparison
_NOTABLE_SHARE = 0.1  # of the gain
_SUBJECTS = {
    "held_out": "On {n} held-out problems, {measure} changed",
    "first_draws": "From the first {n} to the last {n} {unit}, {measure} changed",
}


@dataclass(frozen=True)
class Change:
    """How a run changed the model. `gain` is the later mean less the earlier one."""

    verdict: Literal["improved", "worse", "unclear"]
    basis: Literal["held_out", "first_draws"]
    metric: Measure
    problems: int  # on each side
    gain: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    from_truncation: float | None = None  # the gain that fewer cut-off answers alone would give
    note: str = ""  # a limit of the comparison, as a sentence
    is_scored: bool = True  # False if only a teacher taught

    @property
    def sentence(self) -> str:
        return f"{self._finding} {self.note}".strip()

    @property
    def _finding(self) -> str:
        if not self.is_scored:
            return "No reward can tell whether the model improved."
        if self.gain is None or self.interval is None:
            return "Too few problems were scored to tell whether the model improved."
        opening = {
            "improved": "The model improved.",
            "worse": "The model got worse.",
            "unclear": "It is unclear whether the model improved.",
        }[self.verdict]
        unit = "steps of new rows" if self.metric == "loss" else "problems that were new to the run"
        subject = _SUBJECTS[self.basis].format(n=self.problems, measure=self.metric, unit=unit)
        low, high = self.interval
        places = max(2, 1 - math.floor(math.log10(max(abs(low), abs(high)) or 1)))
        gain, start, end, part = (
            f"{x:+.{places}f}" for x in (self.gain, low, high, self.from_truncation or 0)
        )
        text = f"{opening} {subject} by {gain} (95% interval {start} to {end})."
        if (self.p_value or 0) >= LEVEL and not low <= 0 <= high:
            text += f" The test does not rule out chance (p = {self.p_value:.2f})."
        if self.gain > 0 and (self.from_truncation or 0) >= _NOTABLE_SHARE * self.gain:
            text += f" Fewer answers being cut off would alone give {part}."
        return text


def on_held_out(
    before: Sequence[ProblemScore], after: Sequence[ProblemScore], measure: Measure
) -> Change:
    """Compares the scores that the same problems got before and after training."""
    later = {one.problem: one for one in after}
    before = [one for one in before if one.problem in later]
    after = [later[one.problem] for one in before]
    if len(before) < _FEWEST:
        return Change("unclear", "held_out", measure, len(before))
    gains = [b.score - a.score for a, b in zip(before, after, strict=True)]
    return _decide("held_out", measure, before, after, mean_interval(gains), paired_p_value(gains))


def on_first_draws(
    scores: Sequence[ProblemScore], measure: Measure, later: Sequence[ProblemScore] = ()
) -> Change:
    """Compares the first third with the last. A problem that the dataset repeats counts once.

    `later` has the latest scores of problems that came again. They were trained on, so they can
    only withdraw a verdict.
    """
    distinct: dict[int, ProblemScore] = {}
    for one in scores:
        distinct.setdefault(one.problem, one)
    scores, third = list(distinct.values()), len(distinct) // 3
    if third < _FEWEST:
        return Change("unclear", "first_draws", measure, third)
    change = _unpaired(scores[:third], scores[-third:], measure)
    if not later:
        return change
    latest = [*scores, *later][-min(third, LATEST_DRAWS) :]
    if change.verdict in ("unclear", _unpaired(scores[:third], latest, measure).verdict):
        return replace(change, note="That is the first epoch; --eval-fraction judges a whole run.")
    note = "The latest scores do not bear that out. Compare with the base by `pmetal eval`."
    return replace(change, verdict="unclear", note=note)


def _unpaired(
    early: Sequence[ProblemScore], late: Sequence[ProblemScore], measure: Measure
) -> Change:
    sides = [one.score for one in early], [one.score for one in late]
    test = difference_interval(*sides), permutation_p_value(*sides)
    return _decide("first_draws", measure, early, late, *test)


def _decide(
    basis: Literal["held_out", "first_draws"],
    measure: Measure,
    before: Sequence[ProblemScore],
    after: Sequence[ProblemScore],
    interval: tuple[float, float] | None,
    p_value: float,
) -> Change:
    assert interval
    gain = statistics.mean(x.score for x in after) - statistics.mean(x.score for x in before)
    verdict: Literal["improved", "worse", "unclear"] = "unclear"
    if p_value < LEVEL and not interval[0] <= 0 <= interval[1]:
        verdict = "improved" if (gain < 0 if measure == "loss" else gain > 0) else "worse"
    part = None if measure == "loss" else _from_truncation(before, after)
    return Change(verdict, basis, measure, len(before), gain, interval, p_value, part)


def _from_truncation(before: Sequence[ProblemScore], after: Sequence[ProblemScore]) -> float:
    """The gain if only the share of cut-off answers had changed, and not how each kind scores."""

    def share(side: Sequence[ProblemScore]) -> float:
        return statistics.fmean(one.truncated for one in side)

    if not (fewer := share(before) - share(after)):
        return 0.0
    # Where the earlier side lacks one kind of answer, the later side shows how that kind scores.
    side = before if share(before) < 1 else after
    finished = statistics.mean(x.score - x.truncated_score for x in side) / (1 - share(side))
    side = before if share(before) > 0 else after
    return fewer * (finished - statistics.mean(x.truncated_score for x in side) / share(side))
