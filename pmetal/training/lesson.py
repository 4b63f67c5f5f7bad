"""What a step learns from, and the order in which problems come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pmetal.records import Draw, Group, Metrics, ScoredGroup


@dataclass(frozen=True)
class Lesson:
    groups: Sequence[Group]
    advantages: Sequence[Sequence[float | None]]
    metrics: Metrics
    tokens: int  # of prompts and completions, as TRL counts them
    scored: Sequence[ScoredGroup] = ()  # the same groups, where rewards have scored them


class Teacher(Protocol):
    """The policy's own scored rollouts, or a dataset's worked solutions."""

    def lesson(self, step: int) -> Lesson: ...

    def snapshot(self) -> Callable[[], Any]:
        """Cheap. Calling the result, at any later time, gives the JSON state as of now."""

    def restore(self, state: Any) -> None: ...


class Stream:
    """Problems without end, shuffled anew for each epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.drawn = 0
        self._size, self._seed = size, seed
        self._epoch, self._order = -1, np.empty(0, int)

    def take(self, count: int) -> list[Draw]:
        numbers = range(self.drawn, self.drawn + count)
        self.drawn += count
        return [Draw(number, self._index(number)) for number in numbers]

    def _index(self, number: int) -> int:
        epoch, place = divmod(number, self._size)
        if epoch != self._epoch:
            # NumPy promises that this generator's sequence never changes, as resuming needs.
            random = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._epoch, self._order = epoch, random.permutation(self._size)
        return int(self._order[place])
