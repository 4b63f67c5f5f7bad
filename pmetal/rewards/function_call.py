"""Calls a user's reward function as TRL's GRPOTrainer would. This runs in the worker process."""

import asyncio
import copy
import functools
import importlib
import importlib.util
import inspect
import math
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, cast

from pmetal.errors import InputError, RunError
from pmetal.masking import mask_secrets
from pmetal.records import Message
from pmetal.rewards.reward import Progress, Verdict

_NOT_COLUMNS = {"prompt", "completion", "completion_ids"}
_ALWAYS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One completion. An episode with tools also has its own messages, and may have the rest."""

    text: str
    ids: list[int]
    messages: list[Message] | None = None
    prompt: list[Message] | None = None  # with the text that its environment added
    environment: Any = None


@dataclass(frozen=True, slots=True)
class Call:
    """One group to score. The completions are passed as messages if the prompt is messages."""

    prompt: str | list[Message]
    completions: list[Attempt]
    columns: Mapping[str, Any]
    progress: Progress


def load(source: str | bytes) -> Callable[[Any], Any]:
    return handler(pickle.loads(source) if isinstance(source, bytes) else import_function(source))


def handler(function: Callable[..., Any], with_environments: bool = False) -> Callable[[Any], Any]:
    """Returns the worker's request handler for a reward function.

    The handler scores a `Call`. Given a set of column names instead, it checks that the function's
    signature can be satisfied with them.
    """
    runner = asyncio.Runner()
    more = frozenset({"environments"} if with_environments else ())

    def handle(request: Call | frozenset[str]) -> list[Verdict]:
        if not isinstance(request, Call):
            _check_signature(function, request | more)
            return []
        log = _Log(len(request.completions))
        result = function(**_arguments(function, request, log))
        # A decorator can hide that a function is async.
        return log.verdicts(runner.run(result) if inspect.iscoroutine(result) else result)

    async def handle_async(request: Call | frozenset[str]) -> list[Verdict]:
        if not isinstance(request, Call):
            _check_signature(function, request | more)
            return []
        log = _Log(len(request.completions))
        return log.verdicts(await function(**_arguments(function, request, log)))

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return handle_async if is_async else handle


def verdict(value: Any) -> Verdict:
    """The verdict for a number that a user's code returned."""
    return _Log(1).verdicts([value])[0]


def import_module(where: str) -> ModuleType:
    """Imports a module, or a .py file. Either runs once, however many functions it is to give."""
    sys.path.append(str(Path.cwd()))
    if where.endswith(".py"):
        return _run_file(Path(where).expanduser().absolute())
    return importlib.import_module(where)


def import_function(spec: str) -> Callable[..., Any]:
    where, _, name = spec.rpartition(":")
    module = import_module(where)
    try:
        function: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        defined = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", "") == module.__name__
        ]
        raise InputError(f"{where} has no function {name}. It has: {', '.join(defined) or 'none'}.")
    return function


def _run_file(path: Path) -> ModuleType:
    loaded = sys.modules.get(path.stem), sys.modules.get(f"_{path.stem}_reward")
    for earlier in loaded:
        if Path(getattr(earlier, "__file__", None) or "").resolve() == path.resolve():
            return cast(ModuleType, earlier)
    sys.path.insert(0, str(path.resolve().parent))  # so that it can import the files beside it
    name = f"_{path.stem}_reward" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_signature(function: Callable[..., Any], columns: frozenset[str]) -> None:
    offered = [*_ALWAYS, *sorted(columns - _NOT_COLUMNS)]
    try:
        inspect.signature(function).bind(**accepted(function, dict.fromkeys(offered)))
    except TypeError as error:
        raise InputError(
            f"cannot be called: {error}. Name its parameters from: {', '.join(offered)}."
        ) from None


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _arguments(function: Callable[..., Any], call: Call, log: "_Log") -> dict[str, Any]:
    def each(value: Any) -> list[Any]:
        return [copy.deepcopy(value) for _ in call.completions]

    arguments: dict[str, Any] = {
        name: each(value) for name, value in call.columns.items() if name not in _NOT_COLUMNS
    }
    arguments |= {
        "prompts": [copy.deepcopy(one.prompt or call.prompt) for one in call.completions],
        "completions": [
            one.text
            if isinstance(call.prompt, str)
            else one.messages or [{"role": "assistant", "content": one.text}]
            for one in call.completions
        ],
        "completion_ids": [one.ids for one in call.completions],
        "trainer_state": SimpleNamespace(
            global_step=max(call.progress.step - 1, 0),  # TRL counts the steps that are finished
            max_steps=call.progress.max_steps,
        ),
        "log_extra": log.extra,
        "log_metric": log.metric,
    }
    if call.completions[0].environment is not None:
        arguments["environments"] = [one.environment for one in call.completions]
    return accepted(function, arguments)


class _Log:
    """Collects a call's results as built-in types, so that the trainer imports no user's code."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._extra: dict[str, list[Any]] = {}
        self._metrics: list[tuple[str, float]] = []

    def extra(self, column: str, values: Iterable[Any]) -> None:
        self._extra.setdefault(mask_secrets(str(column)), []).extend(map(_plain, values))

    def metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics.append((mask_secrets(str(name)), float(value)))

    def verdicts(self, result: Any) -> list[Verdict]:
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping):
            raise RunError(
                f"returned {_quoted(result)}, not a list with a number for each completion"
            )
        values = list(result)
        if len(values) != self._count:
            raise RunError(f"returned {len(values)} values for {self._count} completions")
        return [self._verdict(index, value) for index, value in enumerate(values)]

    def _verdict(self, index: int, value: Any) -> Verdict:
        extra = {name: values[index] for name, values in self._extra.items() if index < len(values)}
        number = None if value is None else _finite(value)
        wrong = value is not None and number is None
        failure = f"returned {_quoted(value)}, not a finite number or None" if wrong else None
        return Verdict(number, failure, extra=extra, metrics=self._metrics)


def _quoted(value: Any) -> str:
    return mask_secrets(repr(value))[:60]


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _plain(value: Any) -> Any:
    """Converts `value` to what strict JSON can hold, with secrets masked."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() > 1024):
        return _finite(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {mask_secrets(str(key)): _plain(item) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int) else mask_secrets(str(value))
