"""Supplies each reinforcement-learning step with scored groups that the policy has sampled.

Problems are drawn up to `lag` (--max-policy-age) steps before the step that trains on them.

- With asynchronous rewards, all of them are sampled at once, and scored during the updates.
- With partial rollouts, they wait in the engine's queue and take the slots that come free. A step
  samples only until its own groups are finished, and the others go on under the new weights.

Either way, what a step trains on does not depend on how long its scoring takes.

With asynchronous rewards alone, the last step samples ahead too, so that the run can be extended
exactly. With both, the next step's groups are also finished before the update, which is why the
default lag is then one more.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from pmetal.evaluation.figures import measure_of, problem_score
from pmetal.evaluation.overlap import problem_hash
from pmetal.objective.advantages import has_reward_variance, is_informative
from pmetal.records import Metrics, ProblemScore, ScoredGroup, mean
from pmetal.rewards.failures import FailureStreak
from pmetal.rollout.collector import Collector, PendingGroup
from pmetal.rollout.curriculum import Curriculum
from pmetal.rollout.metrics import group_metrics
from pmetal.rollout.stream import ProblemStream

logger = logging.getLogger(__name__)

MAX_ROUNDS = 10  # of dynamic sampling, for each of a step's groups


@dataclass(frozen=True)
class Lookahead:
    """How many steps sampling runs ahead of training."""

    lag: int = 0  # for which problems are drawn
    finished: int = 0  # whose groups are also sampled to the end before this step's update
    last_step: float = float("inf")  # no problem is drawn for a later one


class RolloutBuffer:
    """Holds the groups that have been drawn and not yet trained on."""

    def __init__(
        self,
        collector: Collector,
        prompts: int,
        lookahead: Lookahead,
        dynamic_sampling: bool,
        seed: int,
        curriculum: Curriculum | None = None,
    ) -> None:
        self._collector, self._prompts = collector, prompts
        self._lookahead, self._dynamic_sampling = lookahead, dynamic_sampling
        self._stream = ProblemStream(len(collector.source.problems), seed)
        self._ahead: deque[list[PendingGroup]] = deque()  # the groups of each later step
        self._shortfall = 0  # groups that dynamic sampling dropped, and has yet to replace
        self._failures = FailureStreak()
        self._has_warned = False
        self._curriculum = curriculum
        self._halves_groups = bool(curriculum and curriculum.halves_groups)
        self.measure = measure_of(collector.scorer)
        rewards_accuracy = any(r.name == "accuracy" and r.weight for r in collector.scorer.rewards)
        by_accuracy = dynamic_sampling and rewards_accuracy
        self._varies = is_informative if by_accuracy else has_reward_variance

    def draw_problems(self, step: int) -> list[PendingGroup]:
        """Submits problems to the engine, up to `lag` steps ahead. Returns this step's."""
        collector, lookahead = self._collector, self._lookahead
        collector.rollout_s = collector.wait_s = 0.0
        collector.source.engine.restart(policy_version=step - 1)
        while len(self._ahead) <= min(lookahead.lag, lookahead.last_step - step):
            count = self._prompts + self._shortfall
            self._ahead.append(self._submit(count, step + len(self._ahead)))
            self._shortfall = 0
        return self._ahead.popleft()

    def sample(self, groups: list[PendingGroup], step: int) -> list[PendingGroup]:
        """Samples `groups` to the end. Returns them, and any that dynamic sampling added."""
        if (self._dynamic_sampling or self._halves_groups) and not self._lookahead.lag:
            groups = self._sample_by_variance(groups, step)
        self._collector.sample([*chain(groups, *islice(self._ahead, self._lookahead.finished))])
        return groups

    def score(self, groups: list[PendingGroup]) -> list[ScoredGroup]:
        """Waits for the rewards, which began on each group as soon as it was sampled."""
        scored = self._collector.collect(groups)
        self._failures.observe(scored)
        for one in scored:
            if self._curriculum and (result := problem_score(0, one, self.measure)):
                self._curriculum.observe(one.group.draw, self._varies(one), result.score >= 1)
        return scored

    def select(self, scored: list[ScoredGroup], step: int) -> list[ScoredGroup]:
        """Returns the groups to train on. If dynamic sampling keeps none, the last ones sampled.

        Only the other rewards, such as the length penalty, and the KL term then give a gradient.
        With a lag, a later step draws the shortfall, so it samples at most twice its prompts.
        """
        if not self._dynamic_sampling:
            return scored
        kept = [group for group in scored if self._varies(group)]
        if self._lookahead.lag:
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

    def problem_scores(self, scored: list[ScoredGroup], is_first: bool) -> list[ProblemScore]:
        """Returns the scores of the first epoch's groups, or of the others, for the verdict.

        A second half that was sampled only because the first half varied would bias them.
        """
        problems, scores = self._collector.source.problems, []
        samples = self._collector.half if self._halves_groups else None
        for one in (one for one in scored if (one.group.draw.number < len(problems)) == is_first):
            index = one.group.draw.index
            name = problem_hash(problems[index]) if problems[index].prompt else index
            scores.append(problem_score(name, one, self.measure, samples))
        return [score for score in scores if score]

    def metrics(self, groups: list[PendingGroup], kept: list[ScoredGroup], step: int) -> Metrics:
        """They cover all the step's groups, including those that were not kept."""
        collector, scored = self._collector, [group.scored for group in groups if group.scored]
        trained = [one.group for one in kept]
        tokens = sum(completion.length for group in trained for completion in group.completions)
        stale = sum(group.stale_tokens(step - 1) for group in trained)
        metrics: Metrics = {
            "epoch": (groups[-1].draw.number + 1) / len(collector.source.problems),
            **group_metrics(scored),
            **collector.source.engine.metrics(),
            "policy_age": step - 1 - min(group.policy_version for group in trained),
            "rollout/stale_tokens": stale / tokens if tokens else None,
            "time/rollout_s": collector.rollout_s,
            "time/reward_s": sum(group.seconds for group in scored),
            "time/reward_wait_s": collector.wait_s,
        }
        if self._curriculum:
            metrics["curriculum/waiting"] = self._curriculum.waiting_share
            metrics["curriculum/half_groups"] = mean(group.is_half for group in groups)
        if self._dynamic_sampling:
            metrics["dynamic_sampling/rounds"] = max(group.round for group in groups)
            metrics["dynamic_sampling/sampled_groups"] = len(scored)
            metrics["dynamic_sampling/kept_groups"] = sum(map(self._varies, scored))
        return metrics

    def snapshot(self) -> Callable[[], Any]:
        state: dict[str, Any] = {"drawn": self._stream.drawn, "shortfall": self._shortfall}
        state |= {"curriculum": self._curriculum.state()} if self._curriculum else {}
        ahead = [*self._ahead]

        def saved(groups: list[PendingGroup]) -> Any:
            return {"step": groups[0].step, "groups": self._collector.save(groups)}

        return lambda: state | {"buffer": [saved(groups) for groups in ahead]}

    def restore(self, state: Any) -> None:
        self._stream.drawn, self._shortfall = state["drawn"], state["shortfall"]
        if self._curriculum:
            self._curriculum.restore(state.get("curriculum", ()))
        for later in state["buffer"]:
            self._ahead.append([self._restore(group, later["step"]) for group in later["groups"]])

    def _submit(self, count: int, step: int) -> list[PendingGroup]:
        curriculum = self._curriculum
        draws = self._stream.take(count, curriculum.is_due if curriculum else None)
        halved = {draw for draw in draws if curriculum and curriculum.starts_with_half(draw)}
        return self._collector.submit(draws, step, halved)

    def _restore(self, saved: Any, step: int) -> PendingGroup:
        draw = self._stream.at(saved["group"]["draw"]["number"])
        # The index differs if the file gives another number of problems than to an earlier release.
        if "scores" in saved and draw.index == saved["group"]["draw"]["index"]:
            return self._collector.restore(saved, step)
        return self._collector.submit([draw], step)[0]

    def _sample_by_variance(self, groups: list[PendingGroup], step: int) -> list[PendingGroup]:
        """Completes each half group with reward variance. Dynamic sampling replaces any without.

        The new samples join the batch that is still decoding. Groups are judged in the order of
        their draws, so that timing does not affect which problems are drawn.
        """
        collector, queue, groups = self._collector, deque(groups), list(groups)
        while queue:
            judged = [queue.popleft() for _ in range(min(len(queue), collector.world.size))]
            for group, scored in zip(judged, collector.collect(judged), strict=True):
                if self._varies(scored):
                    if group.is_half:
                        collector.complete(group)
                elif self._dynamic_sampling and group.round < MAX_ROUNDS:
                    [replacement] = self._submit(1, step)
                    replacement.round = group.round + 1
                    queue.append(replacement)
                    groups.append(replacement)
        return groups
