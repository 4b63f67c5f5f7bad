"""Reinforcement learning's teacher: the policy's own rollouts, sampled `lag` steps ahead.

Step n trains on groups from policy version max(0, n - 1 - lag), however long scoring takes.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from pmetal.objective.advantages import advantages, is_informative
from pmetal.objective.presets import Algorithm
from pmetal.records import Metrics, ScoredGroup
from pmetal.rewards.scorer import FailureStreak
from pmetal.rollout.collector import Collector, PendingGroup, encode
from pmetal.rollout.metrics import group_metrics
from pmetal.training.lesson import Lesson, Stream

logger = logging.getLogger(__name__)

MOST_ROUNDS = 10


class Experience:
    def __init__(
        self, collector: Collector, algorithm: Algorithm, prompts: int, lag: int, seed: int
    ) -> None:
        self._collector, self._algorithm = collector, algorithm
        self._prompts, self._lag = prompts, lag
        self._stream = Stream(len(collector.source.problems), seed)
        self._buffer: deque[list[PendingGroup]] = deque()  # one round for each step ahead
        self._shortfall = 0
        self._failures = FailureStreak()
        self._has_fallen_short = False

    def lesson(self, step: int) -> Lesson:
        collector, engine = self._collector, self._collector.source.engine
        collector.rollout_s = collector.wait_s = 0.0
        engine.restart()
        while len(self._buffer) <= self._lag:
            draws = self._stream.take(self._prompts + self._shortfall)
            self._buffer.append(collector.order(draws, step + len(self._buffer), step - 1))
            self._shortfall = 0
        sampled, rounds = self._collect(self._buffer[0], step)
        self._buffer.popleft()
        self._failures.observe(sampled)
        scored = self._select(sampled, step)

        scale = self._algorithm.scale_rewards
        groups = [one.group for one in scored]
        metrics: Metrics = {
            "epoch": (sampled[-1].group.draw.number + 1) / len(collector.source.problems),
            **group_metrics(sampled),
            **engine.metrics(),
            "policy_age": step - 1 - groups[0].policy_version,
            "time/rollout_s": collector.rollout_s,
            "time/reward_s": sum(one.seconds for one in sampled),
            "time/reward_wait_s": collector.wait_s,
        }
        if self._algorithm.dynamic_sampling:
            metrics["dynamic_sampling/rounds"] = rounds
            metrics["dynamic_sampling/sampled_groups"] = len(sampled)
            metrics["dynamic_sampling/kept_groups"] = sum(map(is_informative, sampled))
        return Lesson(
            groups,
            [advantages([score.total for score in one.scores], scale) for one in scored],
            metrics,
            sum(len(s.group.prompt.ids) + c.length for s in sampled for c in s.group.completions),
            scored,
        )

    def snapshot(self) -> Callable[[], Any]:
        state, buffer = {"drawn": self._stream.drawn, "shortfall": self._shortfall}, [*self._buffer]

        def scored(tickets: list[PendingGroup]) -> Any:
            groups = [encode(one) for one in self._collector.collect(tickets)]
            return {"step": tickets[0].step, "groups": groups}

        return lambda: state | {"buffer": [scored(tickets) for tickets in buffer]}

    def restore(self, state: Any) -> None:
        self._stream.drawn, self._shortfall = state["drawn"], state["shortfall"]
        for ahead in state["buffer"]:
            self._buffer.append(
                [self._collector.restore(g, ahead["step"]) for g in ahead["groups"]]
            )

    def _collect(self, tickets: list[PendingGroup], step: int) -> tuple[list[ScoredGroup], int]:
        """The step's groups, and the rounds that DAPO took to replace the uninformative ones.

        Groups are judged in the order of their draws, one a rank at a time, so that which problems
        are drawn depends on nothing else. A replacement joins the batch that is still decoding.
        """
        collector = self._collector
        refills = self._algorithm.dynamic_sampling and not self._lag
        if not refills:
            collector.sample([ticket for ahead in self._buffer for ticket in ahead])
            return collector.collect(tickets), 1
        rounds, queue, sampled = dict.fromkeys(tickets, 1), deque(tickets), []
        while queue:
            turn = [queue.popleft() for _ in range(min(len(queue), collector.world.size))]
            for ticket, scored in zip(turn, collector.collect(turn), strict=True):
                sampled.append(scored)
                if not is_informative(scored) and rounds[ticket] < MOST_ROUNDS:
                    queue += collector.order(self._stream.take(1), step, step - 1)
                    rounds[queue[-1]] = rounds[ticket] + 1
        return sampled, max(rounds.values())

    def _select(self, sampled: list[ScoredGroup], step: int) -> list[ScoredGroup]:
        if not self._algorithm.dynamic_sampling:
            return sampled
        kept = [scored for scored in sampled if is_informative(scored)]
        if self._lag:
            self._shortfall = max(0, self._prompts - len(kept))
        elif len(kept) < self._prompts and not self._has_fallen_short:
            self._has_fallen_short = True
            logger.warning(
                "Step %d: after %d rounds of dynamic sampling, only %d of %d groups had both right "
                "and wrong answers, so it trains on what it has. The problems may be too easy or "
                "too hard; dynamic_sampling/kept_groups shows if this goes on.",
                *(step, MOST_ROUNDS, len(kept), self._prompts),
            )
        return kept or sampled[-self._prompts :]
