"""Samples a group for each drawn problem, and starts scoring it as soon as it is sampled."""

import json
import time
from collections import ChainMap
from collections.abc import Container, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from pmetal.distributed.world import World
from pmetal.records import Draw, Group, Problem, ScoredGroup
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import GroupSource

_SCORED = TypeAdapter(ScoredGroup)
_GRACE_S = 2.0  # that a checkpoint waits for scores


@dataclass(eq=False)
class PendingGroup:
    """A drawn problem whose group is being sampled or scored. One rank does that for all."""

    draw: Draw
    step: int  # that will train on it
    round: int = 1  # of dynamic sampling: 2 for a replacement, 3 for the replacement of that
    is_half: bool = False  # only the first half of its completions has been asked for
    group: Group | None = None  # once it is sampled
    scoring: Future[ScoredGroup] | None = None
    scored: ScoredGroup | None = None


class Collector:
    def __init__(self, source: GroupSource, scorer: Scorer, world: World, total_steps: int) -> None:
        self.source, self.world = source, world
        self.rollout_s = self.wait_s = 0.0
        self.scorer, self._total_steps = scorer, total_steps
        self._sampling: dict[Draw, PendingGroup] = {}

    @property
    def half(self) -> int:
        return self.source.group_size // 2

    def submit(
        self, draws: Sequence[Draw], step: int, halved: Container[Draw] = ()
    ) -> list[PendingGroup]:
        """Starts a group for each draw, or its first half for those in `halved`."""
        groups = [PendingGroup(draw, step, is_half=draw in halved) for draw in draws]
        for pending in groups:
            self._start(pending, range(self.half if pending.is_half else self.source.group_size))
        return groups

    def complete(self, pending: PendingGroup) -> None:
        """Starts the second half. The whole is scored again, since a reward may compare them."""
        pending.is_half, pending.scoring, pending.scored = False, None, None
        self._start(pending, range(self.half, self.source.group_size))

    def sample(self, groups: Sequence[PendingGroup]) -> None:
        """Runs the engine until these are sampled. Other groups in its batch advance too."""
        began = time.perf_counter()
        while any(pending.draw in self._sampling for pending in groups):
            for group in self.source.advance():
                pending = self._sampling.pop(group.draw)
                earlier = pending.group.completions if pending.group else ()
                whole = replace(pending.group or group, completions=earlier + group.completions)
                self._start_scoring(pending, whole)
        self.rollout_s += time.perf_counter() - began

    def collect(self, groups: Sequence[PendingGroup]) -> list[ScoredGroup]:
        """Waits for the groups' scores. All ranks must call this, with the same groups."""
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

    def save(self, groups: Sequence[PendingGroup]) -> list[Any]:
        """Gives the groups as JSON, for a checkpoint. All ranks must call this.

        A reward may hang, so a group that is not scored within moments is saved with no scores.
        One that is still being sampled is saved as its draw alone.
        """
        wait([pending.scoring for pending in groups if pending.scoring], _GRACE_S)
        own = {}
        for pending in groups:
            scored = pending.scored
            if not scored and pending.scoring and pending.group:
                is_done = pending.scoring.done()
                scored = pending.scoring.result() if is_done else ScoredGroup(pending.group, ())
            if scored:
                own[str(pending.draw.number)] = encode(scored)
        saved = ChainMap(*self.world.gather(own))
        draws = (pending.draw for pending in groups)
        return [saved.get(str(d.number)) or {"group": {"draw": asdict(d)}} for d in draws]

    def restore(self, plain: Any, step: int) -> PendingGroup:
        """Reads a group that `save` gave. Scores that are missing or failed are computed again."""
        scored = self._decode(plain)
        pending = PendingGroup(scored.group.draw, step)
        if scored.scores and not any(score.failures for score in scored.scores):
            pending.scored = scored
        elif self.world.owns(pending.draw.number):
            self._start_scoring(pending, scored.group)
        return pending

    def _start(self, pending: PendingGroup, samples: range) -> None:
        began = time.perf_counter()
        if self.world.owns(pending.draw.number):
            self._sampling[pending.draw] = pending
            self.source.start(pending.draw, samples)
        self.rollout_s += time.perf_counter() - began

    def _start_scoring(self, pending: PendingGroup, group: Group) -> None:
        pending.group = group
        pending.scoring = self.scorer.submit(group, pending.step, self._total_steps)

    def _decode(self, plain: Any) -> ScoredGroup:
        scored = _SCORED.validate_python(plain)
        problem = self.source.problems[scored.group.draw.index]
        problem = replace(problem, prompt=problem.prompt or scored.group.problem.prompt)
        prompt = replace(scored.group.prompt, images=problem.images)
        return replace(scored, group=replace(scored.group, problem=problem, prompt=prompt))


def encode(scored: ScoredGroup) -> Any:
    """Gives a scored group as JSON values, without its row and images, which every rank has.

    The problem's prompt is kept, because a task app's is known only from its episode.
    """
    group: Group = scored.group
    problem, prompt = Problem(group.problem.prompt), replace(group.prompt, images=())
    bare = replace(group, problem=problem, prompt=prompt)
    return json.loads(json.dumps(asdict(replace(scored, group=bare)), default=str))
