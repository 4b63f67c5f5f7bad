"""Turns draws into scored groups: each is sent to be scored as soon as it has been sampled."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from pmetal.records import Draw, Group, Problem, ScoredGroup
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import Source
from pmetal.training.ranks import Ranks

_SCORED = TypeAdapter(ScoredGroup)


@dataclass(eq=False)
class Ticket:
    """A draw on its way. Only the rank that owns it samples and scores it; all get the result."""

    draw: Draw
    step: int  # that will train on it
    scoring: Future[ScoredGroup] | None = None
    scored: ScoredGroup | None = None


class Collector:
    def __init__(self, source: Source, scorer: Scorer, ranks: Ranks, total_steps: int) -> None:
        self.source, self.ranks = source, ranks
        self.rollout_s = self.wait_s = 0.0
        self._scorer, self._total_steps = scorer, total_steps
        self._sampling: dict[Draw, Ticket] = {}

    def order(self, draws: Sequence[Draw], step: int, policy_version: int) -> list[Ticket]:
        tickets = [Ticket(draw, step) for draw in draws]
        began = time.perf_counter()
        for ticket in tickets:
            if self.ranks.owns(ticket.draw.number):
                self._sampling[ticket.draw] = ticket
                self.source.start(ticket.draw, policy_version)
        self.rollout_s += time.perf_counter() - began
        return tickets

    def sample(self, tickets: Sequence[Ticket]) -> None:
        """Returns when these are sampled. Others that are under way advance with them."""
        began = time.perf_counter()
        while any(ticket.draw in self._sampling for ticket in tickets):
            for group in self.source.advance():
                ticket = self._sampling.pop(group.draw)
                ticket.scoring = self._scorer.submit(group, ticket.step, self._total_steps)
        self.rollout_s += time.perf_counter() - began

    def collect(self, tickets: Sequence[Ticket]) -> list[ScoredGroup]:
        """Waits for the scores. All ranks call it, with the same tickets."""
        self.sample(tickets)
        began = time.perf_counter()
        if awaited := {t.draw: t for t in tickets if t.scored is None}:
            groups = [ticket.scoring.result() for ticket in awaited.values() if ticket.scoring]
            if self.ranks.size > 1:
                shares = self.ranks.gather([encode(scored) for scored in groups])
                groups = [self._decode(plain) for share in shares for plain in share]
            for scored in groups:
                awaited[scored.group.draw].scored = scored
        self.wait_s += time.perf_counter() - began
        return [ticket.scored for ticket in tickets if ticket.scored]

    def restore(self, plain: Any, step: int) -> Ticket:
        """From a checkpoint. Scores that failed are asked for again: the reward may be mended."""
        scored = self._decode(plain)
        ticket = Ticket(scored.group.draw, step)
        if not any(score.failures for score in scored.scores):
            ticket.scored = scored
        elif self.ranks.owns(ticket.draw.number):
            ticket.scoring = self._scorer.submit(scored.group, step, self._total_steps)
        return ticket

    def _decode(self, plain: Any) -> ScoredGroup:
        scored = _SCORED.validate_python(plain)
        problem = self.source.problems[scored.group.draw.index]
        problem = replace(problem, prompt=problem.prompt or scored.group.problem.prompt)
        prompt = replace(scored.group.prompt, images=problem.images)
        return replace(scored, group=replace(scored.group, problem=problem, prompt=prompt))


def encode(scored: ScoredGroup) -> Any:
    """As JSON values, without the row and its pictures, which every reader has already.

    The problem's prompt is kept: a task app's is known only from its episode.
    """
    group: Group = scored.group
    problem, prompt = Problem(group.problem.prompt), replace(group.prompt, images=())
    bare = replace(group, problem=problem, prompt=prompt)
    return json.loads(json.dumps(asdict(replace(scored, group=bare)), default=str))
