"""Turns scored samples into metrics: a mean with its interval, and two policies' difference."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pmetal.evaluation.stats import LEVEL, interval, mean_interval, paired_p_value, pass_at
from pmetal.records import ProblemScore, Score, ScoredGroup, mean
from pmetal.rewards.scorer import Scorer

Measure = Literal["accuracy", "reward", "loss"]
Scores = Sequence[float | None]  # one mean for each problem; None if no sample of it was scored


def measure_of(scorer: Scorer) -> Measure:
    """`accuracy` if it is among the rewards, or else their sum without length and format terms."""
    return "accuracy" if any(reward.name == "accuracy" for reward in scorer.rewards) else "reward"


def measured(score: Score, measure: Measure) -> float | None:
    return score.terms.get("accuracy") if measure == "accuracy" else score.task_total


def problem_score(
    problem: int, scored: ScoredGroup, measure: Measure, first: int | None = None
) -> ProblemScore | None:
    """It counts the `first` samples, or all. Returns None if none of them was scored."""
    samples = [
        (score, completion.truncated)
        for one, completion in zip(scored.scores[:first], scored.group.completions, strict=False)
        if (score := measured(one, measure)) is not None
    ]
    columns = zip(*((score, cut, score * cut) for score, cut in samples), strict=True)
    return ProblemScore(problem, *(float(statistics.mean(c)) for c in columns)) if samples else None


@dataclass(frozen=True, slots=True)
class ProblemResult:
    """The scores and lengths of one problem's samples."""

    scores: tuple[float, ...]  # by the measure, for the samples that were scored
    reward: float | None  # the mean of the task's rewards
    majority_is_right: bool
    tokens: int
    truncated: int

    @classmethod
    def of(cls, scored: ScoredGroup, scorer: Scorer) -> "ProblemResult":
        measure, completions = measure_of(scorer), scored.group.completions
        graded = [
            (x, s.extracted) for s in scored.scores if (x := measured(s, measure)) is not None
        ]
        winner = scorer.vote([answer for _, answer in graded])
        return cls(
            scores=tuple(value for value, _ in graded),
            reward=mean(score.task_total for score in scored.scores),
            majority_is_right=winner is not None and graded[winner][0] == 1,
            tokens=sum(completion.length for completion in completions),
            truncated=sum(completion.truncated for completion in completions),
        )


def figures(results: Sequence[ProblemResult], samples: int, measure: Measure) -> dict[str, Any]:
    means, total = [statistics.mean(r.scores) for r in results], len(results) * samples
    is_pass_or_fail = all(score in (0, 1) for result in results for score in result.scores)
    ks = {samples, *(2**power for power in range(samples.bit_length()))} if is_pass_or_fail else ()
    is_graded = measure == "accuracy"
    return {
        "accuracy": statistics.fmean(means) if is_graded else None,
        "reward": mean(result.reward for result in results),
        "interval": interval_of(means, samples, is_pass_or_fail),
        **{
            f"pass@{k}": mean(pass_at(k, r.scores.count(1), len(r.scores)) for r in results)
            for k in sorted(ks)
        },
        "majority": mean(r.majority_is_right for r in results) if is_graded else None,
        "mean_length": sum(result.tokens for result in results) / total,
        "clipped_ratio": sum(result.truncated for result in results) / total,
        "ungraded": total - sum(len(result.scores) for result in results),
    }


def interval_of(means: Sequence[float], samples: int, is_pass_or_fail: bool) -> list[float] | None:
    bounds = interval(means, samples) if is_pass_or_fail else mean_interval(means)
    return list(bounds) if bounds else None


def difference(before: Scores, after: Scores, samples: int, measure: Measure) -> dict[str, Any]:
    """Compares two policies on the problems that both have a score for."""
    gains = [b - a for a, b in zip(before, after, strict=True) if a is not None and b is not None]
    p_value = paired_p_value([gain * samples for gain in gains])
    sign = -1 if measure == "loss" else 1
    return {
        "accuracy": None,
        measure: mean(gains),
        "better": sum(sign * gain > 0 for gain in gains),
        "worse": sum(sign * gain < 0 for gain in gains),
        "p_value": p_value,
        "significant": p_value < LEVEL,
    }


def comparison(before: Scores, after: Scores, measure: Measure) -> dict[str, Any]:
    """Compares a run's first and last evaluations: both intervals, and the paired difference."""

    def bounds(scores: Scores) -> list[float] | None:
        known = [score for score in scores if score is not None]
        return interval_of(known, 1, set(known) <= {0, 1})

    intervals = {"interval_before": bounds(before), "interval_after": bounds(after)}
    return intervals | difference(before, after, 1, measure)
