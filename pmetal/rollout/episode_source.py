"""Samples groups of episodes: they run on an event loop, while this thread runs the engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from pmetal.engine.async_engine import AsyncEngine
from pmetal.errors import RunError
from pmetal.records import Draw, Group, Problem

_MAX_FAILED_PROBLEMS = 4  # the run stops if this many fail before any episode succeeds


class EpisodeSource(ABC):
    """Starts a group of episodes for each drawn problem, and returns the groups as they finish."""

    remedy: str  # for when every episode fails

    def __init__(
        self, problems: Sequence[Problem], async_engine: AsyncEngine, group_size: int
    ) -> None:
        self.problems, self.engine, self.group_size = problems, async_engine.engine, group_size
        self._async_engine = async_engine
        self._open: dict[Draw, tuple[int, Future[Group]]] = {}
        self._has_worked = False
        self._failed: dict[int, str | None] = {}  # by problem, until any episode succeeds

    def start(self, draw: Draw, samples: range) -> None:
        playing = self._play(draw, samples)
        playing.add_done_callback(lambda _: self._async_engine.wake())
        self._open[draw] = self.engine.policy_version, playing

    def advance(self) -> list[Group]:
        self._async_engine.work()
        return self._finished()

    @abstractmethod
    def _play(self, draw: Draw, samples: range) -> Future[Group]:
        """Starts the group's episodes on the event loop."""

    def _finished(self) -> list[Group]:
        done = [draw for draw, (_, playing) in self._open.items() if playing.done()]
        groups = [
            replace(playing.result(), policy_version=version)
            for version, playing in map(self._open.pop, done)
        ]
        for group in groups:
            self._has_worked |= any(c.task_failure is None for c in group.completions)
            if not self._has_worked:
                self._failed[group.draw.index] = group.completions[0].task_failure
        if not (self._open or self._has_worked) and len(self._failed) >= _MAX_FAILED_PROBLEMS:
            first = min(self._failed)
            raise RunError(
                f"Every episode has failed, on {len(self._failed)} problems. "
                f"On {self.problems[first].origin}, {self._failed[first]}. {self.remedy}"
            )
        return groups
