"""The interface that every reward implements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pmetal.records import Completion, Group, Message, Problem

if TYPE_CHECKING:  # every reward's worker imports this module, and none of them reads rows
    from pmetal.data.row_view import SourceRow

# Finds a completion's calls of these tools, each as {"name": ..., "arguments": {...}}.
CallReader = Callable[[Completion, Group, Sequence[Message]], list[Message]]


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


class Ungradable(str):
    """Why a row is skipped even without --skip-bad-rows: it is sound, but wrong replies pass it."""


class Reward(Protocol):
    """Scores the completions of a group.

    `score` and `check` run on the scorer's event loop, so work that may be slow or may hang
    belongs in a `Worker` process.
    """

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        """Returns one verdict for each completion."""

    def view(self, row: "SourceRow") -> Problem:
        """Makes a problem of a row. Raises BadRow if it lacks what this reward needs."""
        return row.problem()

    def instruction(self, problems: Iterable[Problem], trained: str | None) -> str | None:
        """What the system prompt has to say for this reward, or None if that does not matter.

        `trained` is the instruction that the model was trained under, if pmetal trained it.
        """
        return None

    def read_calls_with(self, reader: CallReader) -> None:
        """Is given the parser for the model's own way of writing tool calls."""
        return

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
