"""What one training step trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pmetal.objective.batch import Advantage
from pmetal.records import Group, Metrics, ProblemScore, ScoredGroup


@dataclass(frozen=True)
class StepData:
    groups: Sequence[Group]
    advantages: Sequence[Sequence[Advantage | None]]  # for each completion of each group
    metrics: Metrics
    tokens: int  # of prompts and completions, as TRL counts them
    scored: Sequence[ScoredGroup] = ()  # the same groups with their rewards; empty in SFT
    first_draws: Sequence[ProblemScore] = ()  # of all that were sampled for the first time
    later_draws: Sequence[ProblemScore] = ()  # of the others


class StepSource(Protocol):
    """Supplies each step's data. Its state goes into checkpoints."""

    def snapshot(self) -> Callable[[], Any]:
        """Captures the state cheaply. Calling the result, at any later time, gives it as JSON."""

    def restore(self, state: Any) -> None: ...
