"""A user's reward function, as the trainer's process sees it. `function_call.py` calls it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import cloudpickle

from pmetal.errors import InputError
from pmetal.records import Group, Problem
from pmetal.rewards.function_call import Call
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.worker import CallError, Worker, WorkerLost

_MOST_HANGS = 3  # when this many completions hang alone and none has passed, the rest would too


class UserFunction(Reward):
    def __init__(self, name: str, source: str | Callable[..., Any], timeout: float) -> None:
        self._name, self._timeout = name, timeout
        self._absent: dict[str, None] = {}
        try:
            sent = source if isinstance(source, str) else cloudpickle.dumps(source)
        except Exception as error:
            raise InputError(
                f"Reward {name} cannot be sent to its own process: {error}. Open files, locks and "
                "clients inside the function, or put it in a file and give file.py:function."
            ) from None
        self._worker = Worker("pmetal.rewards.function_call:load", sent)

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        # As in a table, a column that only some rows have is None in the others.
        self._absent |= {name: None for problem in problems for name in problem.columns}
        await self._worker.start(f"reward {self._name}")
        try:
            await self._worker.call(frozenset(self._absent), self._timeout)
        except CallError as error:
            raise InputError(f"Reward {self._name} {error}") from None
        return {}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        call = Call(
            group.problem.prompt,
            [(completion.text, completion.ids) for completion in group.completions],
            {**self._absent, **group.problem.columns},
            progress,
        )
        try:
            return await self._worker.call(call, self._timeout)
        except CallError as error:
            isolated = await self._isolate(call) if len(call.completions) > 1 else None
            return isolated or [Verdict(failure=str(error))] * len(call.completions)

    def close(self) -> None:
        self._worker.close()

    async def _isolate(self, call: Call) -> list[Verdict] | None:
        """Scores each completion alone. None if that shows no particular one to be at fault."""
        verdicts: list[Verdict] = []
        hangs = 0
        for completion in call.completions:
            try:
                alone = replace(call, completions=[completion])
                verdicts += await self._worker.call(alone, self._timeout)
            except CallError as error:
                verdicts.append(Verdict(failure=str(error)))
                hangs += isinstance(error, WorkerLost)
            if hangs == len(verdicts) == _MOST_HANGS:
                return None
        return verdicts if any(verdict.failure for verdict in verdicts) else None
