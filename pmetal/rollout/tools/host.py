"""Holds environments, and calls tools and the rewards that read them. This runs in a worker.

As in TRL, plain functions run one at a time on the main thread, where they may use signal alarms
and SQLite connections. Async ones run together, on an event loop in another thread.
"""

import functools
import inspect
import os
import pickle
import random
import sys
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from pmetal.errors import RunError
from pmetal.rewards import function_call
from pmetal.rewards.function_call import Call
from pmetal.rollout.tools import definitions
from pmetal.rollout.tools.definitions import Description, Spec
from pmetal.threads import LoopThread


@dataclass(frozen=True)
class Invocation:
    name: str
    arguments: dict[str, Any]
    seed: int
    max_characters: int  # of the result. Any more could not fit the episode.


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False

    @classmethod
    def of_error(cls, error: object) -> "ToolResult":
        return cls(str({"error": str(error)}), failed=True)


@dataclass(frozen=True)
class Session:
    """All that has been done to one episode's environment, from which a new worker rebuilds it."""

    number: int
    factory: str
    row: dict[str, Any]
    seed: int
    observation: str | None = None  # None until `reset` has returned
    history: tuple[tuple[Invocation, ToolResult], ...] = ()


class Host:
    """The worker's request handler. A request is a method's name and its arguments."""

    returns_futures = True

    def __init__(self, setup: bytes) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
        tools, factories, self._reward_functions = pickle.loads(setup)
        self._tools = definitions.load_tools(tools)
        self._factories = {n: s and definitions.load_function(s) for n, s in factories.items()}
        self._environments: dict[int, Any] = {}
        self._loop = LoopThread("tools")
        self._handler = functools.cache(
            lambda reward: function_call.handler(self._reward(reward), with_environments=True)
        )

    def __call__(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def describe(self) -> dict[str, Description]:
        made = {name: factory and factory() for name, factory in self._factories.items()}
        return {name: definitions.describe(self._tools, one) for name, one in made.items()}

    def describe_reward(self, reward: str | int) -> tuple[bool, bool]:
        """Whether it can take `environments`, and whether it is async."""
        takes = definitions.takes_environments(self._reward(reward))
        return takes, inspect.iscoroutinefunction(self._handler(reward))

    def reset(self, session: Session) -> str:
        _seed(session.seed)
        environment = self._factories[session.factory]()
        row = function_call.accepted(environment.reset, session.row)
        observation = self._awaited(environment.reset(**row))
        self._environments[session.number] = environment
        return "" if observation is None else _text(observation)

    def call(self, session: Session | None, call: Invocation) -> ToolResult | Future[ToolResult]:
        """A tool's exception is its result. Only an environment that is lost raises one."""
        methods = definitions.methods(self._environment(session)) if session else []
        tools = {tool.__name__: tool for tool in (*self._tools, *methods)}
        _seed(call.seed)
        try:
            if call.name not in tools:
                raise ValueError(f"Tool {call.name} not found.")
            value = tools[call.name](**call.arguments)
            if inspect.iscoroutine(value):
                return self._loop.start(_finish(value, call))
            return ToolResult(_text(value)[: call.max_characters])
        except (Exception, SystemExit) as error:
            return ToolResult.of_error(str(error)[: call.max_characters])

    def get_reward(self, session: Session) -> Any:
        environment = self._environment(session)
        _seed(session.seed + 1)
        value = environment.get_reward()

        async def verdict() -> Any:
            return function_call.verdict(await value if inspect.iscoroutine(value) else value)

        return self._loop.start(verdict())

    def score(self, reward: str | int, request: Call | frozenset[str]) -> Any:
        """Answers as a reward's own worker would, with each session's environment put in."""
        if isinstance(request, Call):
            attempts = [
                replace(attempt, environment=self._environment(attempt.environment))
                for attempt in request.completions
            ]
            _seed(request.completions[0].environment.seed + 1)
            request = replace(request, completions=attempts)
        result = self._handler(reward)(request)
        return self._loop.start(result) if inspect.iscoroutine(result) else result

    def forget(self, number: int) -> None:
        self._environments.pop(number, None)

    def _reward(self, reward: str | int) -> Callable[..., Any]:
        spec: Spec = self._reward_functions[reward] if isinstance(reward, int) else reward
        return definitions.load_function(spec)

    def _environment(self, session: Session) -> Any:
        """If the worker that had it was killed, this repeats its calls on a new instance."""
        if session.number not in self._environments:
            is_same = self.reset(session) == session.observation and all(
                _result(self.call(session, call)) == result for call, result in session.history
            )
            if not is_same:
                self.forget(session.number)
                raise RunError(
                    "its worker was killed, and a new environment gave other results for the "
                    "same calls"
                )
        return self._environments[session.number]

    def _awaited(self, value: Any) -> Any:
        return self._loop.start(value).result() if inspect.iscoroutine(value) else value


async def _finish(running: Any, call: Invocation) -> ToolResult:
    _seed(call.seed)  # other calls may have drawn numbers since this one was made
    try:
        return ToolResult(_text(await running)[: call.max_characters])
    except (Exception, SystemExit) as error:
        return ToolResult.of_error(str(error)[: call.max_characters])


def _result(result: ToolResult | Future[ToolResult]) -> ToolResult:
    return result.result() if isinstance(result, Future) else result


def _seed(seed: int) -> None:
    """Makes what users' code draws depend on the call, and not on which calls came before it."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _text(value: Any) -> str:
    """`str(value)`, but a list of content parts gives its text."""
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        kinds = {str(part.get("type")) for part in value}
        if "image" in kinds and any("image" in part for part in value):
            raise ValueError("The result has an image, and pmetal shows a tool's text only.")
        if kinds == {"text"} and all(isinstance(part.get("text"), str) for part in value):
            value = "".join(part["text"] for part in value)
    return str(value).encode(errors="replace").decode()
