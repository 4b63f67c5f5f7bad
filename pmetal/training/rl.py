"""Supplies each reinforcement-learning step with scored groups that the policy has sampled.

With asynchronous rewards, sampling runs `lag` steps ahead of training. Step n then trains on groups
from policy version max(0, n - 1 - lag), however long their scoring takes.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from pmetal.objective.advantages import is_informative
from pmetal.records import Metrics, ScoredGroup
from pmetal.rewards.failures import FailureStreak
from pmetal.rollout.collector import Collector, PendingGroup
from pmetal.rollout.metrics import group_metrics
from pmetal.rollout.stream import ProblemStream

logger = logging.getLogger(__name__)

MAX_ROUNDS = 10  # of dynamic sampling, for each of a step's groups


class RolloutBuffer:
    """Holds the groups that have been drawn and not yet trained on."""

    def __init__(
        self, collector: Collector, prompts: int, lag: int, dynamic_sampling: bool, seed: int
    ) -> None:
        self._collector, self._prompts = collector, prompts
        self._lag, self._dynamic_sampling = lag, dynamic_sampling
        self._stream = ProblemStream(len(collector.source.problems), seed)
        self._ahead: deque[list[PendingGroup]] = deque()  # the groups of each later step
        self._shortfall = 0  # groups that dynamic sampling dropped, and has yet to replace
        self._failures = FailureStreak()
        self._has_warned = False

    def draw_problems(self, step: int) -> list[PendingGroup]:
        """Submits problems to the engine, up to `lag` steps ahead. Returns this step's."""
        collector = self._collector
        collector.rollout_s = collector.wait_s = 0.0
        collector.source.engine.restart()
        while len(self._ahead) <= self._lag:
            draws = self._stream.take(self._prompts + self._shortfall)
            self._ahead.append(collector.submit(draws, step + len(self._ahead), step - 1))
            self._shortfall = 0
        return self._ahead.popleft()

    def sample(self, groups: list[PendingGroup], step: int) -> list[PendingGroup]:
        """Samples all that was drawn. Returns `groups`, and any that dynamic sampling added."""
        if self._dynamic_sampling and not self._lag:
            return self._sample_with_replacements(groups, step)
        self._collector.sample([*groups, *(group for later in self._ahead for group in later)])
        return groups

    def score(self, groups: list[PendingGroup]) -> list[ScoredGroup]:
        """Waits for the rewards, which began on each group as soon as it was sampled."""
        scored = self._collector.collect(groups)
        self._failures.observe(scored)
        return scored

    def select(self, scored: list[ScoredGroup], step: int) -> list[ScoredGroup]:
        """The groups to train on. If dynamic sampling would keep none, these are the last ones."""
        if not self._dynamic_sampling:
            return scored
        kept = [group for group in scored if is_informative(group)]
        if self._lag:
            self._shortfall = max(0, self._prompts - len(kept))
        elif len(kept) < self._prompts and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Step %d: after %d rounds of dynamic sampling, only %d of %d groups had both right "
                "and wrong answers, so it trains on what it has. The problems may be too easy or "
                "too hard; dynamic_sampling/kept_groups shows if this goes on.",
                *(step, MAX_ROUNDS, len(kept), self._prompts),
            )
        return kept or scored[-self._prompts :]

    def metrics(self, groups: list[PendingGroup], kept: list[ScoredGroup], step: int) -> Metrics:
        """They cover all the step's groups, including those that were not kept."""
        collector, scored = self._collector, [group.scored for group in groups if group.scored]
        metrics: Metrics = {
            "epoch": (groups[-1].draw.number + 1) / len(collector.source.problems),
            **group_metrics(scored),
            **collector.source.engine.metrics(),
            "policy_age": step - 1 - kept[0].group.policy_version,
            "time/rollout_s": collector.rollout_s,
            "time/reward_s": sum(group.seconds for group in scored),
            "time/reward_wait_s": collector.wait_s,
        }
        if self._dynamic_sampling:
            metrics["dynamic_sampling/rounds"] = max(group.round for group in groups)
            metrics["dynamic_sampling/sampled_groups"] = len(scored)
            metrics["dynamic_sampling/kept_groups"] = sum(map(is_informative, scored))
        return metrics

    def snapshot(self) -> Callable[[], Any]:
        state, ahead = {"drawn": self._stream.drawn, "shortfall": self._shortfall}, [*self._ahead]

        def saved(groups: list[PendingGroup]) -> Any:
            return {"step": groups[0].step, "groups": self._collector.save(groups)}

        return lambda: state | {"buffer": [saved(groups) for groups in ahead]}

    def restore(self, state: Any) -> None:
        self._stream.drawn, self._shortfall = state["drawn"], state["shortfall"]
        for later in state["buffer"]:
            self._ahead.append([self._restore(group, later["step"]) for group in later["groups"]])

    def _restore(self, saved: Any, step: int) -> PendingGroup:
        draw = self._stream.at(saved["group"]["draw"]["number"])
        if draw.index == saved["group"]["draw"]["index"]:
            return self._collector.restore(saved, step)
        # The run's file gives another number of problems than it did to an earlier release.
        return self._collector.submit([draw], step, max(0, step - 1 - self._lag))[0]

    def _sample_with_replacements(
        self, groups: list[PendingGroup], step: int
    ) -> list[PendingGroup]:
        """DAPO's dynamic sampling: draws a new problem for each group with no reward variance.

        The new problem joins the batch that is still decoding. Groups are judged in the order of
        their draws, so that timing does not affect which problems are drawn.
        """
        collector, queue, groups = self._collector, deque(groups), list(groups)
        while queue:
            judged = [queue.popleft() for _ in range(min(len(queue), collector.world.size))]
            for group, scored in zip(judged, collector.collect(judged), strict=True):
                if not is_informative(scored) and group.round < MAX_ROUNDS:
                    [replacement] = collector.submit(self._stream.take(1), step, step - 1)
                    replacement.round = group.round + 1
                    queue.append(replacement)
                    groups.append(replacement)
        return groups
