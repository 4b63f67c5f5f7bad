"""Describes the groups that `pmetal probe` sampled, and says what to change before training."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pmetal.evaluation.figures import Measure, measured
from pmetal.masking import mask_secrets
from pmetal.objective.advantages import has_reward_variance, has_spread
from pmetal.records import ScoredGroup, mean

_EXAMPLES = 2  # groups
_MANY_TRUNCATED = 0.25
_FEW_VARY = 0.15  # of the groups
_HALF = 0.5


def probe_metrics(groups: Sequence[ScoredGroup], measure: Measure) -> dict[str, Any]:
    """`pass_rates` counts the problems by the share of their samples that earned full marks."""
    completions = [c for one in groups for c in one.group.completions if c.turns]
    lengths = [completion.length for completion in completions] or [0]
    scores = [[x for s in one.scores if (x := measured(s, measure)) is not None] for one in groups]
    every = [score for of_group in scores for score in of_group]
    is_marked = all(0 <= score <= 1 for score in every)
    rates = Counter(of_group.count(1) / len(of_group) for of_group in scores if of_group)
    return {
        "metric": measure,
        "mean_reward": mean(score.total for one in groups for score in one.scores),
        "mean_score": mean(every),
        "pass_rates": (
            [{"rate": rate, "problems": rates[rate]} for rate in sorted(rates)]
            if is_marked
            else None
        ),
        "zero_variance": statistics.fmean(not has_reward_variance(one) for one in groups),
        "is_constant": not has_spread(every),
        "truncated": mean(completion.truncated for completion in completions) or 0.0,
        "lengths": {
            "median": statistics.median(lengths),
            "mean": statistics.fmean(lengths),
            "max": max(lengths),
        },
    }


def examples(groups: Sequence[ScoredGroup]) -> list[dict[str, Any]]:
    """The best and the worst completion of a few groups. Groups whose rewards vary come first."""
    shown = []
    for one in sorted(groups, key=lambda one: not has_reward_variance(one))[:_EXAMPLES]:
        pairs = list(zip(one.scores, one.group.completions, strict=True))
        pairs.sort(key=lambda pair: -float("inf") if pair[0].total is None else pair[0].total)
        shown += [
            {
                "origin": one.group.problem.origin,
                "gold": one.group.problem.gold,
                "completion": mask_secrets(completion.text),
                "reward": score.total,
                "truncated": completion.truncated,
            }
            for score, completion in (pairs[-1:] + pairs[:1])[: len(pairs)]
        ]
    return shown


def advice(
    metrics: dict[str, Any], limit: int, has_teacher: bool, saves_samples: bool
) -> list[str]:
    """`saves_samples` is whether the run has dynamic sampling or a curriculum already."""
    pieces, score, flat = [], metrics["mean_score"], metrics["zero_variance"]
    if metrics["truncated"] > _MANY_TRUNCATED:
        pieces.append(
            f"The limit is too short: {metrics['truncated']:.0%} of the completions were cut off "
            f"at {limit} tokens. Raise --max-completion-length, unless brevity is part of the task."
        )
    if flat > 1 - _FEW_VARY and not has_teacher:
        pieces.append(_why_few_vary(metrics, score))
    if pieces:
        return pieces
    if flat >= _HALF and not (has_teacher or saves_samples):
        return [
            f"Go ahead. {flat:.0%} of the groups have no reward variance, and --dapo would replace "
            "them. --curriculum spends fewer samples on them."
        ]
    return ["Go ahead: give the same flags to `pmetal grpo`."]


def _why_few_vary(metrics: dict[str, Any], score: float) -> str:
    is_marked, is_graded = metrics["pass_rates"] is not None, metrics["metric"] == "accuracy"
    too_hard = (
        "Warm-start with `pmetal train`, add a --teacher, raise --num-generations, or use an "
        "easier --dataset."
    )
    if metrics["is_constant"] and not is_graded:
        also = f" If it is right, the problems are too hard. {too_hard}" if score == 0 else ""
        also = " If it is right, the problems are too easy." if score == 1 else also
        return (
            f"The reward never varies: every completion got {score:g}. Check your --reward with "
            f"`pmetal score`.{also}"
        )
    if is_marked and score <= _FEW_VARY:
        return f"The problems are too hard: the mean score is {score:.2f}. {too_hard}"
    if is_marked and score >= 1 - _FEW_VARY:
        return f"The problems are too easy: the mean score is {score:.2f}. Use a harder --dataset."
    return (
        "The reward hardly ever varies within a group. Raise --temperature or --num-generations, "
        "and check that your --reward depends on the completion."
    )
