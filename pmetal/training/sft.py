"""Supplies each supervised step with the rows' own replies, each with an advantage of 1."""

from collections.abc import Callable, Sequence
from typing import Any

from pmetal.models.chat import Chat
from pmetal.objective.presets import Algorithm
from pmetal.records import Completion, Draw, Group, Problem, Turn
from pmetal.rollout.stream import ProblemStream
from pmetal.training.step import StepData

# Before any update the ratio is 1, and this is the mean negative log-likelihood of a token.
SFT = Algorithm(surrogate="cispo", normaliser="token")


class SupervisedExamples:
    def __init__(self, problems: Sequence[Problem], chat: Chat, prompts: int, seed: int) -> None:
        self._problems, self._chat, self._prompts = problems, chat, prompts
        self._stream = ProblemStream(len(problems), seed)

    def next_step(self) -> StepData:
        groups = [self._group(draw) for draw in self._stream.take(self._prompts)]
        tokens = sum(group.tokens for group in groups)
        epoch = self._stream.drawn / len(self._problems)
        return StepData(groups, [[1.0]] * len(groups), {"epoch": epoch}, tokens)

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
