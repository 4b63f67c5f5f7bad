"""Chooses the charts that a report draws, and downsamples long curves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from pmetal.reporting.history import RunHistory, Series


@dataclass(frozen=True)
class Chart:
    key: str  # a * stands for a reward's name, here and in the title
    title: str
    note: str = ""
    is_share: bool = False
    in_terminal: bool = False


SECTIONS = {
    "Learning": [
        Chart("reward", "Reward", "weighted total", in_terminal=True),
        Chart("eval/accuracy", "Held-out accuracy", "", is_share=True, in_terminal=True),
        Chart("eval/reward", "Held-out reward", in_terminal=True),
        Chart("eval/task_reward", "Held-out task reward", "without length and format terms"),
        Chart("eval/loss", "Held-out loss", "nats per token", in_terminal=True),
        Chart("rewards/*/mean", "Reward: *", "before its weight", in_terminal=True),
        Chart("rewards/*/failures", "Failures of *", "errors and time-outs"),
        Chart("frac_reward_zero_std", "Zero-variance groups", "all advantages 0", is_share=True),
        Chart("dynamic_sampling/rounds", "Sampling rounds", "of dynamic sampling"),
        Chart("curriculum/waiting", "Problems passed over", "by the curriculum", is_share=True),
        Chart("completions/mean_length", "Length", "mean tokens", in_terminal=True),
        Chart("completions/clipped_ratio", "Truncated", "at the token limit", is_share=True),
        Chart("tools/call_frequency", "Tool calls", "per episode", in_terminal=True),
        Chart("tools/failure_frequency", "Failed tool calls", is_share=True),
    ],
    "Policy": [
        Chart("entropy", "Entropy", "nats per token", in_terminal=True),
        Chart("kl", "KL", "from the starting policy", in_terminal=True),
        Chart("teacher/kl", "KL from the teacher", "nats per token", in_terminal=True),
        Chart("grad_norm", "Gradient norm", "before clipping"),
        Chart("loss", "Loss"),
        Chart("clip_ratio/region_mean", "Clipped tokens", is_share=True),
        Chart("sampling/logp_diff_mean", "Sampler against trainer", "nats per token"),
        Chart("rollout/stale_tokens", "Stale tokens", "sampled by an older policy", is_share=True),
        Chart("update/skipped", "Skipped updates", "not finite"),
        Chart("learning_rate", "Learning rate"),
    ],
    "Cost": [
        Chart("time/step_s", "Step time", "seconds"),
        Chart("rollout/tokens_per_s", "Sampling speed", "tokens per second"),
        Chart("train/tokens_per_s", "Training speed", "tokens per second"),
        Chart("speculative/acceptance_rate", "Drafts accepted", is_share=True),
        Chart("memory/peak_gb", "Peak memory", "GB"),
    ],
}
_SUPERVISED_LOSS = Chart("loss", "Loss", "nats per token", in_terminal=True)
_HIDDEN_IF_ZERO = (
    "rewards/*/failures",
    "rollout/stale_tokens",
    "update/skipped",
    "clip_ratio/region_mean",
    "kl",
)


@dataclass(frozen=True)
class Curve:
    """A downsampled series. Each point keeps the extremes of its steps, so that spikes show."""

    steps: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


def charts_for(runs: Sequence[RunHistory]) -> dict[str, list[Chart]]:
    """Returns, for each section, the charts for which at least one run has data."""
    keys = list(dict.fromkeys(key for run in runs for key in run.series))
    sections = dict(SECTIONS)
    if all(run.main_metric == "loss" for run in runs):
        sections["Learning"] = [_SUPERVISED_LOSS, *sections["Learning"]]
        sections["Policy"] = [chart for chart in sections["Policy"] if chart.key != "loss"]

    def expand(chart: Chart) -> list[Chart]:
        found = [key for key in keys if fnmatchcase(key, chart.key)]
        if chart.key in _HIDDEN_IF_ZERO:
            found = [
                k for k in found if any(r.series[k].values.any() for r in runs if k in r.series)
            ]
        before, _, after = chart.key.partition("*")
        names = {key: key.removeprefix(before).removesuffix(after) for key in found}
        return [replace(chart, key=k, title=chart.title.replace("*", n)) for k, n in names.items()]

    shown = {
        title: [c for chart in charts for c in expand(chart)] for title, charts in sections.items()
    }
    return {title: charts for title, charts in shown.items() if charts}


def downsample(series: Series, most_points: int) -> Curve:
    count = len(series.values)
    points = min(count, most_points)
    starts = np.arange(points) * count // points
    sizes = np.diff(starts, append=count)
    return Curve(
        (np.add.reduceat(series.steps, starts) / sizes).round().tolist(),
        (np.add.reduceat(series.values, starts) / sizes).tolist(),
        np.minimum.reduceat(series.values, starts).tolist(),
        np.maximum.reduceat(series.values, starts).tolist(),
    )
