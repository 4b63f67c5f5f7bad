"""Computes a step's reward and completion metrics, under the names that TRL uses."""

import math
import statistics
from collections.abc import Iterable, Sequence

from pmetal.objective.advantages import has_spread
from pmetal.records import Metrics, ScoredGroup, mean

# The names that the log itself uses, whether or not a given run or step writes them.
_RESERVED_NAMES = {
    *("event", "timestamp", "step", "epoch", "num_tokens", "policy_age", "learning_rate"),
    *("loss", "grad_norm", "kl", "entropy", "reward", "reward_std", "frac_reward_zero_std"),
}
_RESERVED_PREFIXES = (
    *("clip_ratio/", "completions/", "dynamic_sampling/", "eval/", "memory/", "rewards/"),
    *("rollout/", "sampling/", "speculative/", "time/", "tools/", "train/", "update/"),
    *("curriculum/", "teacher/"),
    *("custom/", "_"),  # Weights & Biases starts its own names with an underscore
)


def user_metric_name(name: str) -> str:
    """Returns the key for a `log_metric` name. A name that the log reserves gets `custom/`."""
    is_reserved = name in _RESERVED_NAMES or name.startswith(_RESERVED_PREFIXES)
    return f"custom/{name}" if is_reserved else name


def _standard_deviation(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    try:
        return statistics.stdev(known) if len(known) > 1 else None
    except OverflowError:
        return math.inf


def group_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    scores = [score for scored in groups for score in scored.scores]
    completions = [c for scored in groups for c in scored.group.completions if c.turns]
    logged = dict.fromkeys(name for scored in groups for name in scored.metrics)
    metrics: Metrics = {
        "reward": mean(score.total for score in scores),
        "reward_std": _standard_deviation(score.total for score in scores),
        "frac_reward_zero_std": mean(not has_spread([s.total for s in g.scores]) for g in groups),
        "completions/mean_length": mean(completion.length for completion in completions),
        "completions/max_length": max((c.length for c in completions), default=None),
        "completions/clipped_ratio": mean(completion.truncated for completion in completions),
    }
    if uses := [completion.tool_use for completion in completions if completion.tool_use]:
        calls = sum(use.calls for use in uses)
        metrics["tools/call_frequency"] = calls / len(uses)
        metrics["tools/failure_frequency"] = sum(use.failures for use in uses) / max(calls, 1)
    for name in dict.fromkeys(name for score in scores for name in score.terms):
        values = [score.terms.get(name) for score in scores]
        metrics[f"rewards/{name}/mean"] = mean(values)
        metrics[f"rewards/{name}/std"] = _standard_deviation(values)
        metrics[f"rewards/{name}/failures"] = sum(name in score.failures for score in scores)
    return {
        user_metric_name(name): mean(g.metrics.get(name) for g in groups) for name in logged
    } | metrics
