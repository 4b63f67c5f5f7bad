"""The interface that every reward implements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pmetal.records import Group, Problem


@dataclass(frozen=True, slots=True)
class Progress:
    """How far the run has come. Reward functions see it as `trainer_state`."""

    step: int  # counted from 1
    max_steps: int


@dataclass(frozen=True, slots=True)
class Verdict:
    """One reward's result for one completion.

    If it has neither a value nor a failure, the reward does not apply to that completion.
    """

    value: float | None = None
    failure: str | None = None
    extracted: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    metrics: Sequence[tuple[str, float]] = ()  # averaged by name over the group


class Reward(Protocol):
    """Scores the completions of a group.

    Its methods run on the scorer's event loop, so work that may be slow or may hang belongs in a
    `Worker` process.
    """

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        """Returns one verdict for each completion."""

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        """Returns the indices of the rows that cannot be scored, each with the reason.

        Raises InputError if the reward cannot be used at all.
        """
        return {}

    def close(self) -> None:
        return


@dataclass(frozen=True, slots=True)
class Weighted:
    """A reward, with its name in the logs and its weight in the total."""

    name: str
    reward: Reward
    weight: float = 1.0
