"""Supplies each supervised step with the rows' own replies, each with an advantage of 1."""

from collections.abc import Callable, Sequence
from typing import Any

from pmetal.evaluation.figures import Measure
from pmetal.models.chat import Chat
from pmetal.models.replies import taught_group
from pmetal.objective.presets import Algorithm
from pmetal.records import Problem
from pmetal.rollout.stream import ProblemStream
from pmetal.training.step_data import StepData

# With an advantage of 1 and an importance ratio of 1, this loss is the mean negative
# log-likelihood of the replies' tokens.
SFT = Algorithm(surrogate="cispo", normaliser="token")


class SupervisedExamples:
    """The `StepSource` of `pmetal train`. Each row is a group with one completion."""

    measure: Measure = "loss"

    def __init__(self, problems: Sequence[Problem], chat: Chat, prompts: int, seed: int) -> None:
        self._problems, self._chat, self._prompts = problems, chat, prompts
        self._stream = ProblemStream(len(problems), seed)

    def next_step(self) -> StepData:
        draws = self._stream.take(self._prompts)
        groups = [taught_group(self._chat, self._problems[draw.index], draw) for draw in draws]
        tokens = sum(group.tokens for group in groups)
        epoch = self._stream.drawn / len(self._problems)
        return StepData(groups, [[1.0]] * len(groups), {"epoch": epoch}, tokens)

    def snapshot(self) -> Callable[[], Any]:
        state = {"drawn": self._stream.drawn}
        return lambda: state

    def restore(self, state: Any) -> None:
        self._stream.drawn = state["drawn"]
