"""Loads a user's tools and environments, and describes them. This runs in a worker process."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pmetal.errors import InputError
from pmetal.records import Message
from pmetal.rewards.function_call import import_function, import_module

Function = Callable[..., Any]
Spec = str | Function  # FILE.py, FILE.py:name or module:name, or the object itself
# A row's `environment` column chooses among several. A single one, or none, has the name "".
Factories = Mapping[str, Spec | None]


@dataclass(frozen=True)
class Description:
    """What the trainer needs to know of the tools that one kind of episode is offered."""

    schemas: tuple[Message, ...]  # in OpenAI's form
    async_tools: frozenset[str]
    reward_name: str | None  # the environment's class, if it has `get_reward`
    has_async_reward: bool


def load_tools(specs: Sequence[Spec]) -> list[Function]:
    files = (_public_functions(s) if _is_file(s) else [load_function(s)] for s in specs)
    return [function for functions in files for function in functions]


def load_function(spec: Spec) -> Function:
    return import_function(spec) if isinstance(spec, str) else spec


def methods(environment: Any) -> list[Function]:
    """An environment's tools. They are listed on its class, so that no property is evaluated."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    tools = (name for name in names if name[0] != "_" and name not in ("reset", "get_reward"))
    return [getattr(environment, name) for name in tools]


def describe(functions: Sequence[Function], environment: Any) -> Description:
    kind = type(environment).__name__
    if environment is not None and not callable(getattr(environment, "reset", None)):
        raise InputError(f"{kind} has no reset method. Add `def reset(self, **row)`.")
    tools = [*functions, *methods(environment)]
    schemas = tuple(map(_schema, tools))
    names = [tool.__name__ for tool in tools]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two tools are named {twice}. Rename one.")
    async_tools = frozenset(tool.__name__ for tool in tools if inspect.iscoroutinefunction(tool))
    reward = getattr(environment, "get_reward", None)
    return Description(schemas, async_tools, reward and kind, inspect.iscoroutinefunction(reward))


def takes_environments(reward: Function) -> bool:
    parameters = inspect.signature(reward).parameters.values()
    return any(p.name == "environments" or p.kind is p.VAR_KEYWORD for p in parameters)


def _is_file(spec: Spec) -> bool:
    return isinstance(spec, str) and spec.endswith(".py")


def _public_functions(file: Any) -> list[Function]:
    """Those in `__all__`, or else those that the file defines with no leading underscore.

    A reward function may share the file, and is known by its parameters.
    """
    module = import_module(file)
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    functions = [
        value
        for value in (getattr(module, name) for name in names)
        if inspect.isfunction(inspect.unwrap(value))
        and not inspect.signature(value).parameters.keys() & {"completions", "environments"}
    ]
    if not functions:
        raise InputError(
            f"{file} defines no public function. To offer one that it imports, list it in "
            "__all__. For a class, give --environment FILE.py:Class."
        )
    return functions


def _schema(tool: Function) -> Message:
    """The schema that transformers makes of a function, and so the words that TRL would show."""
    from transformers.utils.chat_template_utils import get_json_schema

    # A script's function arrives without the globals that only its postponed annotations name.
    if getattr(tool, "__module__", "") == "__main__":
        for name in typing.__all__:
            getattr(inspect.unwrap(tool), "__globals__", {}).setdefault(name, getattr(typing, name))
    try:
        return get_json_schema(tool)
    except Exception as error:  # evaluating a type hint may raise anything
        raise InputError(
            f"{getattr(tool, '__name__', tool)} cannot be described to the model "
            f"({str(error).rstrip('.!')}). A tool is a function with type hints, and a docstring "
            "that has each parameter under `Args:`. If it is no tool, start its name with _."
        ) from None
