"""What scored groups look like, in TRL's terms."""

import statistics
from collections.abc import Iterable, Sequence

from pmetal.objective.advantages import has_spread
from pmetal.records import Metrics, ScoredGroup, mean


def deviation(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None


def group_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for scored in groups for score in scored.scores]
    completions = [c for scored in groups for c in scored.group.completions if c.turns]
    logged = dict.fromkeys(name for scored in groups for name in scored.metrics)
    metrics: Metrics = {
        "reward": mean(score.total for score in scores),
        "reward_std": deviation(score.total for score in scores),
        "frac_reward_zero_std": mean(not has_spread([s.total for s in g.scores]) for g in groups),
        "completions/mean_length": mean(completion.length for completion in completions),
        "completions/max_length": max((c.length for c in completions), default=None),
        "completions/clipped_ratio": mean(completion.truncated for completion in completions),
    }
    for name in dict.fromkeys(name for score in scores for name in score.terms):
        values = [score.terms.get(name) for score in scores]
        metrics[f"rewards/{name}/mean"] = mean(values)
        metrics[f"rewards/{name}/std"] = deviation(values)
        metrics[f"rewards/{name}/failures"] = sum(name in score.failures for score in scores)
    return {name: mean(g.metrics.get(name) for g in groups) for name in logged} | metrics
