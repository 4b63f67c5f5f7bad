"""The seam through which every kind of reward enters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pmetal.records import Group, Problem


@dataclass(frozen=True, slots=True)
class Progress:
    step: int  # counted from 1
    max_steps: int


@dataclass(frozen=True, slots=True)
class Verdict:
    """What one reward says of one completion. With neither value nor failure, it does not apply."""

    value: float | None = None
    failure: str | None = None
    extracted: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    metrics: Sequence[tuple[str, float]] = ()  # averaged by name over the group


class Reward(Protocol):
    """Runs on the scorer's event loop, so whatever may be slow or may hang goes to a `Worker`."""

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        """One verdict for each completion."""

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        """Why some rows cannot be scored, by index. InputError if the reward is at fault."""
        return {}

    def close(self) -> None:
        return


@dataclass(frozen=True, slots=True)
class Weighted:
    name: str
    reward: Reward
    weight: float = 1.0
