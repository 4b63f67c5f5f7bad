"""Sampling held-out problems. It has its own noise, and changes nothing that training samples."""

from collections.abc import Iterator
from dataclasses import dataclass

from pmetal.distributed.world import World
from pmetal.records import Draw, Metrics, ScoredGroup, mean
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.collector import Collector
from pmetal.rollout.source import GroupSource

_AT_ONCE = 256  # problems that are rendered and waiting


def sample_all(
    source: GroupSource, scorer: Scorer, world: World, step: int = 0, total_steps: int = 1
) -> Iterator[ScoredGroup]:
    """One group for each problem, in order. Each call has the same noise, so results pair up."""
    collector = Collector(source, scorer, world, total_steps)
    source.engine.restart()
    for first in range(0, len(source.problems), _AT_ONCE):
        numbers = range(first, min(first + _AT_ONCE, len(source.problems)))
        yield from collector.collect(collector.submit([Draw(n, n) for n in numbers], step, step))


@dataclass(frozen=True)
class Evaluator:
    source: GroupSource
    scorer: Scorer
    grader: Scorer | None  # for `accuracy`, where that is not among the run's rewards
    world: World
    every: int | None
    total_steps: int

    def is_due(self, step: int) -> bool:
        return step in (0, self.total_steps) or bool(self.every and step % self.every == 0)

    def measure(self, step: int) -> Metrics:
        groups = graded = list(
            sample_all(self.source, self.scorer, self.world, step, self.total_steps)
        )
        if self.grader:
            grading = [self.grader.submit(one.group, step, self.total_steps) for one in groups]
            graded = [future.result() for future in grading]
        completions = [c for one in groups for c in one.group.completions if c.turns]
        return {
            "eval/accuracy": mean(s.terms.get("accuracy") for one in graded for s in one.scores),
            "eval/reward": mean(score.total for one in groups for score in one.scores),
            "eval/mean_length": mean(completion.length for completion in completions),
            "eval/clipped_ratio": mean(completion.truncated for completion in completions),
        }
