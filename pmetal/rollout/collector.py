"""Turns draws into scored groups: each is sent to be scored as soon as it has been sampled."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from pmetal.distributed.world import World
from pmetal.records import Draw, Group, Problem, ScoredGroup
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import GroupSource

_SCORED = TypeAdapter(ScoredGroup)


@dataclass(eq=False)
class PendingGroup:
    """A draw on its way. Only the rank that owns it samples and scores it; all get the result."""

    draw: Draw
    step: int  # that will train on it
    round: int = 1  # of dynamic sampling: 2 for a replacement, 3 for the replacement of that
    scoring: Future[ScoredGroup] | None = None
    scored: ScoredGroup | None = None


class Collector:
    def __init__(self, source: GroupSource, scorer: Scorer, world: World, total_steps: int) -> None:
        self.source, self.world = source, world
        self.rollout_s = self.wait_s = 0.0
        self._scorer, self._total_steps = scorer, total_steps
        self._sampling: dict[Draw, PendingGroup] = {}

    def submit(self, draws: Sequence[Draw], step: int, policy_version: int) -> list[PendingGroup]:
        groups = [PendingGroup(draw, step) for draw in draws]
        began = time.perf_counter()
        for pending in groups:
            if self.world.owns(pending.draw.number):
                self._sampling[pending.draw] = pending
                self.source.start(pending.draw, policy_version)
        self.rollout_s += time.perf_counter() - began
        return groups

    def sample(self, groups: Sequence[PendingGroup]) -> None:
        """Returns when these are sampled. Others that are under way advance with them."""
        began = time.perf_counter()
        while any(pending.draw in self._sampling for pending in groups):
            for group in self.source.advance():
                pending = self._sampling.pop(group.draw)
                pending.scoring = self._scorer.submit(group, pending.step, self._total_steps)
        self.rollout_s += time.perf_counter() - began

    def collect(self, groups: Sequence[PendingGroup]) -> list[ScoredGroup]:
        """Waits for the scores. All ranks call it, with the same groups."""
        self.sample(groups)
        began = time.perf_counter()
        if awaited := {one.draw: one for one in groups if one.scored is None}:
            results = [pending.scoring.result() for pending in awaited.values() if pending.scoring]
            if self.world.size > 1:
                shares = self.world.gather([encode(scored) for scored in results])
                results = [self._decode(plain) for share in shares for plain in share]
            for scored in results:
                awaited[scored.group.draw].scored = scored
        self.wait_s += time.perf_counter() - began
        return [pending.scored for pending in groups if pending.scored]

    def restore(self, plain: Any, step: int) -> PendingGroup:
        """From a checkpoint. Scores that failed are asked for again: the reward may be mended."""
        scored = self._decode(plain)
        pending = PendingGroup(scored.group.draw, step)
        if not any(score.failures for score in scored.scores):
            pending.scored = scored
        elif self.world.owns(pending.draw.number):
            pending.scoring = self._scorer.submit(scored.group, step, self._total_steps)
        return pending

    def _decode(self, plain: Any) -> ScoredGroup:
        scored = _SCORED.validate_python(plain)
        problem = self.source.problems[scored.group.draw.index]
        problem = replace(problem, prompt=problem.prompt or scored.group.problem.prompt)
        prompt = replace(scored.group.prompt, images=problem.images)
        return replace(scored, group=replace(scored.group, problem=problem, prompt=prompt))


def encode(scored: ScoredGroup) -> Any:
    """As JSON values, without the row and its images, which every reader has already.

    The problem's prompt is kept: a task app's is known only from its episode.
    """
    group: Group = scored.group
    problem, prompt = Problem(group.problem.prompt), replace(group.prompt, images=())
    bare = replace(group, problem=problem, prompt=prompt)
    return json.loads(json.dumps(asdict(replace(scored, group=bare)), default=str))
