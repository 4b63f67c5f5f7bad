"""Samples groups of completions: the interface, and its implementation for a dataset."""

from collections import Counter, abc
from typing import Protocol

from pmetal.config.sections import SamplingSettings
from pmetal.engine.engine import Engine
from pmetal.engine.sequence import Request, SamplingParams, Sequence
from pmetal.models.chat import Chat
from pmetal.ops.noise import key_of
from pmetal.records import Completion, Draw, Group, Problem


class GroupSource(Protocol):
    """Produces a group of completions for each problem that is drawn."""

    problems: abc.Sequence[Problem]
    engine: Engine
    group_size: int

    def start(self, draw: Draw, samples: range) -> None:
        """Starts these samples of the group for `draw`. Several draws may be in progress."""

    def advance(self) -> list[Group]:
        """Runs the engine for a step, and returns the groups that finished in it."""


class DatasetSource:
    """Samples `group_size` single-turn completions for each drawn row of a dataset."""

    def __init__(
        self,
        problems: abc.Sequence[Problem],
        chat: Chat,
        engine: Engine,
        settings: SamplingSettings,
        group_size: int,
        key: int,
    ) -> None:
        self.problems, self.engine, self.group_size = problems, engine, group_size
        self._chat, self._settings, self._key = chat, settings, key
        self._open: dict[Draw, list[Sequence]] = {}

    def start(self, draw: Draw, samples: range) -> None:
        settings = self._settings
        prompt = self._chat.render(self.problems[draw.index])
        sampling = SamplingParams(settings.temperature, settings.top_k, settings.top_p)
        keys = (key_of(self._key, draw.number, n) for n in samples)
        requests = (Request(prompt, key, settings.max_completion_length, sampling) for key in keys)
        self._open[draw] = [self.engine.submit(request) for request in requests]

    def advance(self) -> list[Group]:
        self.engine.step()
        done = [draw for draw, seqs in self._open.items() if all(seq.finish for seq in seqs)]
        return [self._group(draw, self._open.pop(draw)) for draw in done]

    def _group(self, draw: Draw, seqs: list[Sequence]) -> Group:
        completions = tuple(
            Completion(
                (seq.turn,), self._chat.completion_text(seq.ids), truncated=seq.finish == "length"
            )
            for seq in seqs
        )
        prompt = seqs[0].request.prompt
        (first, _), *later = sorted(sum((seq.versions for seq in seqs), Counter[int]()).items())
        return Group(self.problems[draw.index], prompt, completions, draw, first, dict(later))
