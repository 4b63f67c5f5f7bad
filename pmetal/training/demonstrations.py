"""Supervised training's teacher: each row's own reply, with an advantage of 1."""

from collections.abc import Callable, Sequence
from typing import Any

from pmetal.models.chat import Chat
from pmetal.objective.presets import Algorithm
from pmetal.records import Completion, Draw, Group, Problem, Turn
from pmetal.training.lesson import Lesson, Stream

# Before any update the ratio is 1, and this is the mean negative log-likelihood of a token.
IMITATION = Algorithm(surrogate="cispo", normaliser="token")


class Demonstrations:
    def __init__(self, problems: Sequence[Problem], chat: Chat, prompts: int, seed: int) -> None:
        self._problems, self._chat, self._prompts = problems, chat, prompts
        self._stream = Stream(len(problems), seed)

    def lesson(self, step: int) -> Lesson:
        groups = [self._group(draw) for draw in self._stream.take(self._prompts)]
        tokens = sum(len(group.prompt.ids) + group.completions[0].length for group in groups)
        epoch = self._stream.drawn / len(self._problems)
        return Lesson(groups, [[1.0]] * len(groups), {"epoch": epoch}, tokens)

    def snapshot(self) -> Callable[[], Any]:
        state = {"drawn": self._stream.drawn}
        return lambda: state

    def restore(self, state: Any) -> None:
        self._stream.drawn = state["drawn"]

    def _group(self, draw: Draw) -> Group:
        problem = self._problems[draw.index]
        prompt, reply = self._chat.render(problem), self._chat.reply_ids(problem)
        completion = Completion((Turn(prompt.ids, reply, ()),), self._chat.decode(reply))
        return Group(problem, prompt, (completion,), draw)
