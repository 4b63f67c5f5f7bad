"""Samples and scores held-out problems. Evaluation does not change what training samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pmetal.distributed.world import World
from pmetal.evaluation.figures import Measure, measured
from pmetal.models.pack import Pack
from pmetal.models.policy import Policy
from pmetal.records import Draw, Group, Metrics, ScoredGroup, mean
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.collector import Collector
from pmetal.rollout.source import GroupSource

_AT_ONCE = 256  # problems that are submitted to the engine together


def sample_all(
    source: GroupSource,
    scorer: Scorer,
    world: World,
    step: int = 0,
    total_steps: int = 1,
    on_sampled: Callable[[int], None] = lambda count: None,
) -> Iterator[ScoredGroup]:
    """Yields a group for each problem, in order. Every call has the same sampling noise."""
    collector = Collector(source, scorer, world, total_steps)
    source.engine.restart(step)
    for first in range(0, len(source.problems), _AT_ONCE):
        numbers = range(first, min(first + _AT_ONCE, len(source.problems)))
        pending = collector.submit([Draw(n, n) for n in numbers], step)
        for group in pending:
            collector.sample([group])
            on_sampled(1)
        yield from collector.collect(pending)


def supervised_losses(policy: Policy, examples: Sequence[Group]) -> list[float | None]:
    """For each example, the mean negative log-probability of its replies' tokens."""
    packs = (Pack([(group, group.completions[0].turns)]) for group in examples)
    return [-float(policy.logprobs(pack, 1.0)[0].mean()) for pack in packs]


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics  # for the log
    measure: Measure  # what chooses `best/`
    scores: tuple[float | None, ...]  # by that measure, for each problem
    truncated: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Evaluator:
    """Evaluates during a training run, with one sample for each problem."""

    source: GroupSource
    scorer: Scorer
    grader: Scorer | None  # logs `accuracy`, where that is not among the run's rewards
    measure: Measure
    get_losses: Callable[[], list[float | None]] | None  # if the measure is the loss
    world: World
    every: int | None
    total_steps: int

    def is_due(self, step: int) -> bool:
        return step in (0, self.total_steps) or bool(self.every and step % self.every == 0)

    def evaluate(self, step: int) -> Evaluation:
        groups = graded = list(
            sample_all(self.source, self.scorer, self.world, step, self.total_steps)
        )
        if self.grader:
            grading = [self.grader.submit(one.group, step, self.total_steps) for one in groups]
            graded = [future.result() for future in grading]
        scores = [score for one in groups for score in one.scores]
        completions = [c for one in groups for c in one.group.completions if c.turns]
        metrics = {
            "eval/accuracy": mean(s.terms.get("accuracy") for one in graded for s in one.scores),
            "eval/reward": mean(score.total for score in scores),
            "eval/task_reward": mean(score.task_total for score in scores),
            "eval/mean_length": mean(completion.length for completion in completions),
            "eval/clipped_ratio": mean(completion.truncated for completion in completions),
        }
        if self.get_losses:
            losses = self.get_losses()
            return Evaluation(metrics | {"eval/loss": mean(losses)}, self.measure, tuple(losses))
        measures = tuple(measured(score, self.measure) for score in scores)
        truncated = tuple(c.truncated for one in groups for c in one.group.completions)
        return Evaluation(metrics, self.measure, measures, truncated)
