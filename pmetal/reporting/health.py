"""Warns when a run is not learning. Each warning names the likely cause and a flag that helps."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from pmetal.config.sections import TASK_REWARDS
from pmetal.records import Metrics, ScoredGroup

SHORT = 3  # steps to look back over, for a fault that shows in every step
LONG = 10  # steps to look back over, for a trend
HARMFUL_GAP = 0.1  # nats per token, at which the importance weights are off by 10% on average
_NOTABLE_WAIT_S = 3.0  # over SHORT steps; a shorter wait may be only a worker that is starting
_IDENTICAL = "completions/identical"  # the share of groups of identical completions; not logged


class Health:
    """Watches the metrics of recent steps, and gives each warning at most once."""

    def __init__(self, config: Mapping[str, Any], total_steps: int = LONG) -> None:
        self._config, self.total_steps = config, total_steps
        self._first: list[Metrics] = []
        self._recent: list[Metrics] = []
        self._format_was_earned = False
        self._checks: list[Callable[[], str | None]] = [
            self._truncation,
            self._no_spread,
            self._identical_samples,
            self._sampler_gap,
            self._entropy_collapse,
            self._format_never_earned,
            self._slow_scoring,
        ]

    def observe(self, metrics: Metrics, groups: Sequence[ScoredGroup] = ()) -> list[str]:
        """Records a step, and returns any new warnings."""
        if groups:
            same = [len({c.text for c in scored.group.completions}) == 1 for scored in groups]
            metrics = {**metrics, _IDENTICAL: fmean(same)}
        if len(self._first) < SHORT:
            self._first.append(metrics)
        self._recent = [*self._recent[1 - LONG :], metrics]
        self._format_was_earned |= bool(metrics.get("rewards/format/mean"))
        warnings = {check: text for check in self._checks if (text := check())}
        self._checks = [check for check in self._checks if check not in warnings]
        return list(warnings.values())

    def _mean(self, key: str, steps: int) -> float | None:
        """Returns the metric's mean over the latest steps, or None if any of them lacks it."""
        values = [v for metrics in self._recent[-steps:] if (v := metrics.get(key)) is not None]
        return fmean(values) if len(values) == steps else None

    def _accuracy(self, steps: int) -> float | None:
        """The mean of `accuracy` or of the task reward, each of which is 1 for a right answer."""
        means = (self._mean(f"rewards/{name}/mean", steps) for name in ("accuracy", *TASK_REWARDS))
        return next((mean for mean in means if mean is not None), None)

    def _no_spread(self) -> str | None:
        if self._config.get("teacher"):
            return None  # such groups still teach
        if (self._mean("dynamic_sampling/kept_groups", SHORT) or 0) >= 1:
            return None  # frac_reward_zero_std includes groups that dynamic sampling replaced
        if self._mean("frac_reward_zero_std", SHORT) == 1:
            steps, which = SHORT, "every group"
        elif (self._mean("frac_reward_zero_std", LONG) or 0) >= 0.9:
            steps, which = LONG, "nearly every group"
        else:
            return None
        accuracy = self._accuracy(steps)
        truncated = self._mean("completions/clipped_ratio", steps) or 0
        if truncated >= 0.9 or (truncated > 0.5 and (accuracy or 0) <= 0.1):
            cause = (
                f"{truncated:.0%} of them were cut off at the length limit. "
                "Raise --max-completion-length."
            )
        elif accuracy is None:
            cause = "The reward does not tell them apart: try --reward on them with `pmetal score`."
        elif accuracy >= 0.9:
            cause = "The answers are all right: the problems are too easy. Use a harder --dataset."
        elif accuracy > 0.1:
            replaces = self._config.get("dynamic_sampling")
            cause = (
                "Each problem is always solved or never. Raise --num-generations or "
                f"--temperature{'' if replaces else ', or let --dapo replace such groups'}."
            )
        else:
            cause = (
                "The answers are all wrong. Compare them with `gold` in completions.jsonl; "
                "if the grading is fair, use an easier --dataset, raise --num-generations, or "
                "warm-start with `pmetal train`."
            )
        return (
            f"No reward spread for {steps} steps: in {which} the completions earned the same "
            f"reward, so there is nothing to learn from. {cause}"
        )

    def _truncation(self) -> str | None:
        """A policy that learns to finish within its first few steps needs no remedy."""
        is_nearly_all = (self._mean("completions/clipped_ratio", SHORT) or 0) >= 0.9
        steps = SHORT if is_nearly_all else min(LONG, max(SHORT, self.total_steps))
        share = self._mean("completions/clipped_ratio", steps)
        if share is None or share <= 0.5:
            return None
        limit = self._config.get("max_completion_length")
        return (
            f"{share:.0%} of the last {steps} steps' completions were truncated"
            f"{f' at {limit} tokens' if limit else ''}, so the reward mostly teaches brevity. "
            "Raise --max-completion-length, or ask for a short answer with --system-prompt."
        )

    def _identical_samples(self) -> str | None:
        is_solved = (self._accuracy(SHORT) or 0) >= 0.9
        if is_solved or self._config.get("teacher") or (self._mean(_IDENTICAL, SHORT) or 0) < 0.9:
            return None
        narrowing = ["--top-p"] * ((self._config.get("top_p") or 1) < 1)
        narrowing += ["--top-k"] * bool(self._config.get("top_k"))
        return (
            f"For {SHORT} steps each group's completions were identical, so all advantages are 0. "
            f"Raise {' or '.join(['--temperature', *narrowing])}."
        )

    def _sampler_gap(self) -> str | None:
        gap = self._mean("sampling/logp_diff_mean", SHORT)
        if gap is None or gap < HARMFUL_GAP:
            return None
        config, remedies = self._config, []
        if bits := config.get("grpo_kv_bits"):
            verb = "drop" if bits == 8 else "raise or drop"
            remedies.append(f"The sampler's cache has {bits} bits: {verb} --grpo-kv-bits.")
        runs_ahead = config.get("async_rewards") or config.get("partial_rollouts")
        if runs_ahead and config.get("max_policy_age", 1):
            remedies.append("Samples come from an older policy: lower --max-policy-age.")
        if config.get("lora_dropout"):
            remedies.append("Only the trainer has dropout: lower --lora-dropout.")
        remedy = " ".join(remedies) or "Rounding is the likely cause: try --dtype float32."
        return (
            f"The sampler's log-probs differ from the trainer's by {gap:.2f} nats per token, "
            f"which biases the updates. {remedy}"
        )

    def _entropy_collapse(self) -> str | None:
        first = [v for metrics in self._first if (v := metrics.get("entropy")) is not None]
        now = self._mean("entropy", LONG)
        is_solved = (self._accuracy(LONG) or 0) >= 0.9
        if not first or now is None or is_solved or now >= min(0.1, fmean(first) / 10):
            return None
        clips = self._config.get("updates_per_step", 1) > 1
        return (
            f"Entropy has collapsed from {fmean(first):.2f} to {now:.3f} nats per token: the "
            "policy has stopped exploring. Lower --learning-rate, or raise "
            f"{'--beta or --epsilon-high' if clips else '--beta'}."
        )

    def _format_never_earned(self) -> str | None:
        if self._format_was_earned or self._mean("rewards/format/mean", SHORT) is None:
            return None
        remedy = (
            "Warm-start with `pmetal train`, or raise --max-completion-length if they are cut off."
            if self._config.get("reasoning_rewards")
            else "Add --reasoning-rewards, which asks for one in the prompt."
        )
        return f"The format reward has always been 0: no completion has a thinking block. {remedy}"

    def _slow_scoring(self) -> str | None:
        waited, total = (
            sum(metrics.get(key) or 0 for metrics in self._recent[-SHORT:])
            for key in ("time/reward_wait_s", "time/step_s")
        )
        if waited < _NOTABLE_WAIT_S or not 0 < total < 2 * waited:
            return None
        overlap = (
            "With --async-rewards, a higher --max-policy-age overlaps more of it with training."
            if self._config.get("async_rewards")
            else "Add --async-rewards, which overlaps scoring with training."
        )
        return (
            f"Waiting for rewards takes {waited / total:.0%} of a step. Raise "
            f"--reward-concurrency, so that more calls run at once. {overlap}"
        )
