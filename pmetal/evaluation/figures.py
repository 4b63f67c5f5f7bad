"""Turns scored samples into the figures that `pmetal eval` reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pmetal.evaluation.stats import LEVEL, interval, paired_p_value, pass_at
from pmetal.records import ScoredGroup
from pmetal.rewards.scorer import Scorer


@dataclass(frozen=True, slots=True)
class ProblemResult:
    """Counts over one problem's samples."""

    right: int
    graded: int
    majority_is_right: bool
    tokens: int
    truncated: int

    @classmethod
    def of(cls, scored: ScoredGroup, scorer: Scorer) -> "ProblemResult":
        scores = [score for score in scored.scores if score.total is not None]
        winner = scorer.vote([score.extracted for score in scores])
        completions = scored.group.completions
        return cls(
            right=sum(score.total == 1 for score in scores),
            graded=len(scores),
            majority_is_right=winner is not None and scores[winner].total == 1,
            tokens=sum(completion.length for completion in completions),
            truncated=sum(completion.truncated for completion in completions),
        )

    @property
    def accuracy(self) -> float:
        return self.right / self.graded


def figures(outcomes: Sequence[ProblemResult], samples: int) -> dict[str, Any]:
    accuracies, total = [outcome.accuracy for outcome in outcomes], len(outcomes) * samples
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "accuracy": statistics.fmean(accuracies),
        "interval": list(interval(accuracies, samples)),
        **{
            f"pass@{k}": statistics.fmean(pass_at(k, o.right, o.graded) for o in outcomes)
            for k in ks
        },
        "majority": statistics.fmean(outcome.majority_is_right for outcome in outcomes),
        "mean_length": sum(outcome.tokens for outcome in outcomes) / total,
        "clipped_ratio": sum(outcome.truncated for outcome in outcomes) / total,
        "ungraded": total - sum(outcome.graded for outcome in outcomes),
    }


def difference(pairs: Sequence[tuple[ProblemResult, ...]], samples: int) -> dict[str, Any]:
    gains = [adapter.accuracy - base.accuracy for base, adapter in pairs]
    p_value = paired_p_value([round(gain * samples) for gain in gains])
    return {
        "accuracy": statistics.fmean(gains),
        "better": sum(gain > 0 for gain in gains),
        "worse": sum(gain < 0 for gain in gains),
        "p_value": p_value,
        "significant": p_value < LEVEL,
    }
