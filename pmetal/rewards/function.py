"""Sends completions to a user's reward function, which runs in a worker process.

The worker's side is `function_call.py`.
"""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem
from pmetal.rewards.function_call import Attempt, Call
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.worker import CallError, Worker, WorkerLost
from pmetal.rewards.worker_pool import WorkerPool

Send = Callable[[Call, float], Awaitable[Any]]  # takes a call and its timeout

# If the first completions of a group each hang when scored alone, the others are not tried.
_MAX_HANGS = 3
_EXPECTED_MESSAGES = re.compile(
    r"string indices must be|string index out of range|can only concatenate str \(not \"list"
    r"|can only concatenate list \(not \"str|'str' object has no attribute '(get|items|keys)'"
)
_EXPECTED_STRINGS = re.compile(r"'list' object has no attribute|(got|not) '?list\b")


class UserFunction(Reward):
    """A reward function with the signature that TRL's GRPOTrainer expects.

    It receives prompts and completions as strings, unless `as_messages` is set or any checked row
    is a conversation. It then receives lists of messages for every row.
    """

    def __init__(
        self,
        name: str,
        source: str | Callable[..., Any],
        timeout: float,
        as_messages: bool,
        concurrency: int | None = None,
    ) -> None:
        self.source, self.as_messages = source, as_messages
        self._name, self._timeout = name, timeout
        self._empty_columns: dict[str, None] = {}
        try:
            sent = source if isinstance(source, str) else cloudpickle.dumps(source)
        except Exception as error:
            raise InputError(
                f"Reward {name} cannot be sent to its own process: {error}. Open files, locks and "
                "clients inside the function, or put it in a file and give file.py:function."
            ) from None
        self._worker = WorkerPool(
            lambda: Worker("pmetal.rewards.function_call:load", sent), concurrency
        )

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        columns = self.note_columns(problems)
        await self._worker.start(f"reward {self._name}")
        try:
            await self._worker.call(columns, self._timeout)
        except CallError as error:
            raise InputError(f"Reward {self._name} {error}") from None
        return {}

    def note_columns(self, problems: Sequence[Problem]) -> frozenset[str]:
        """Returns every column that the rows have had, which the function will be offered."""
        # As in a table, a column that only some rows have is None in the others.
        self._empty_columns |= {name: None for problem in problems for name in problem.columns}
        self.as_messages |= any(not isinstance(problem.prompt, str) for problem in problems)
        return frozenset(self._empty_columns)

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        nothing = [None] * len(group.completions)
        return await self.score_with(self._worker.call, group, progress, nothing)

    async def score_with(
        self, send: Send, group: Group, progress: Progress, environments: Sequence[Any]
    ) -> Sequence[Verdict]:
        """Scores in whichever worker `send` reaches."""
        call = Call(
            group.problem.messages if self.as_messages else group.problem.prompt,
            list(map(_attempt, group.completions, environments)),
            {**self._empty_columns, **group.problem.columns},
            progress,
        )
        try:
            return await send(call, self._timeout)
        except CallError as error:
            failed = [_failure(error, call)] * len(call.completions)
            if len(call.completions) == 1 or not (
                alone := await self._score_each_alone(send, call)
            ):
                return failed
            # An exception that no single completion raises is a fault in how the function handles
            # a group, such as returning one score for all. A lost worker shows no such fault.
            is_explained = isinstance(error, WorkerLost) or any(v.failure for v in alone)
            return alone if is_explained else failed

    def close(self) -> None:
        self._worker.close()

    async def _score_each_alone(self, send: Send, call: Call) -> list[Verdict] | None:
        """Calls the function once for each completion. Returns None if it seems to hang on all."""
        verdicts: list[Verdict] = []
        hangs = 0
        for completion in call.completions:
            try:
                alone = replace(call, completions=[completion])
                verdicts += await send(alone, self._timeout)
            except CallError as error:
                verdicts.append(_failure(error, call))
                hangs += isinstance(error, WorkerLost)
            if hangs == len(verdicts) == _MAX_HANGS:
                return None
        return verdicts


def _attempt(completion: Completion, environment: Any) -> Attempt:
    if not (use := completion.tool_use):
        return Attempt(completion.text, completion.ids)
    messages, start = list(completion.transcript), use.prompt_messages
    ids = completion.ids_with_results
    return Attempt(completion.text, ids, messages[start:], messages[:start], environment)


def _failure(error: CallError, call: Call) -> Verdict:
    """Adds advice if the error suggests that the function expects the other kind of input."""
    advice = ""
    if isinstance(call.prompt, str) and _EXPECTED_MESSAGES.search(str(error)):
        advice = "; it was given strings, so add --reward-messages if it expects lists of messages"
    elif not isinstance(call.prompt, str) and _EXPECTED_STRINGS.search(str(error)):
        advice = (
            "; it was given lists of messages, as conversations and --reward-messages imply, "
            'so the text of a completion is completion[0]["content"]'
        )
    return Verdict(failure=f"{error}{advice}")
