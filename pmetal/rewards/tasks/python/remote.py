"""Lets the tests, in one process, use what the reply defines in another.

The reply never shares a process with the tests. So it cannot read them, patch what they call, or
report their result, and no `__eq__` of its own takes part in an assertion.
"""

import builtins
import contextlib
import json
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from pmetal.rewards.tasks.python.values import decode, encode

REPLY_ENDED = "the reply's process ended"
_LONGEST_MESSAGE = 2**26
# What the tests may do to the reply's objects. Comparing and arithmetic are left out on purpose.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "state": lambda value: [id(type(value)), getattr(value, "__dict__", None) or id(value)],
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    **{f.__name__: f for f in (getattr, setattr, isinstance, bool, len, iter, next, str, repr)},
}


class Peer:
    """One end of the connection. While it waits for an answer, it performs the other's requests."""

    def __init__(
        self, reading: int, writing: int, offered: Mapping[str, Callable[..., Any]]
    ) -> None:
        self.calls = 0  # that the other side has answered
        self._reader, self._writer = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._offered = offered
        self._own: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}
        self._errors: dict[str, type[Exception]] = {}
        self._held: list[tuple[Any, Any]] | None = None  # arguments, and what calls made of them

    @contextlib.contextmanager
    def asserting(self) -> Iterator[None]:
        """Until the assertion ends, a call that returns a value does not change its arguments.

        Otherwise a reply could pass `assert f(x) == sorted(x)` by emptying `x`.
        """
        outer, held = self._held, list[tuple[Any, Any]]()
        self._held = held
        try:
            yield
        finally:
            self._held = outer
            for argument, changed in held:
                _update(argument, changed)

    def ask(self, operation: str, *operands: Any) -> Any:
        self._send("ask", operation, operands)
        kind, result, after = self.serve()
        if operation == "call":
            self.calls += 1
            for argument, changed in zip(operands[1], after, strict=False):
                if self._held is None or result is None:
                    _update(argument, changed)
                else:
                    self._held.append((argument, changed))
        if kind == "return":
            return result
        error_class, text = result
        if not (isinstance(error_class, type) and issubclass(error_class, Exception)):
            _give_up("the reply raised what is not an Exception")
        # A StopIteration would end a loop such as all(map(...)) early, as if it had passed.
        if issubclass(error_class, StopIteration) and operation != "next":
            raise RuntimeError("the reply raised StopIteration")
        raise error_class.__new__(error_class, text)

    def serve(self) -> list[Any]:
        """Performs requests until a message comes that is not one, and returns that."""
        while (message := self._receive())[0] == "ask":
            _, operation, operands = message
            try:
                outcome = "return", self._offered[operation](*operands)
            except Exception as error:
                outcome = "raise", (type(error), f"{error!s:.200}")
            self._send(*outcome, operands[1] if operation == "call" else ())
        return message

    def _send(self, *message: Any) -> None:
        line = json.dumps(encode(list(message), self._refer)).encode()
        try:
            self._writer.write(line + b"\n")
            self._writer.flush()
        except OSError:
            _give_up(REPLY_ENDED)

    def _receive(self) -> list[Any]:
        if not (line := self._reader.readline(_LONGEST_MESSAGE)):
            _give_up(REPLY_ENDED)
        try:
            kind, first, second = decode(json.loads(line), self._resolve)
        except Exception:
            _give_up("the reply's process sent what is not a value")
        return [str(kind), first, second]

    def _refer(self, value: Any) -> Any:
        if isinstance(value, Remote):
            return {"yours": value._number}
        if isinstance(value, type) and issubclass(value, Exception):
            return {
                "error": [base.__name__ for base in value.__mro__ if issubclass(base, Exception)]
            }
        self._own[id(value)] = value
        return {"mine": id(value)}

    def _resolve(self, kind: str, content: Any) -> Any:
        if kind == "yours":
            return self._own[content]
        if kind == "error":
            return self._error_class(content)
        return self._remotes.setdefault(content, Remote(self, content))

    def _error_class(self, names: list[str]) -> type[Exception]:
        """The built-in exception of the first name, or else a stand-in with the same ancestors."""
        known = getattr(builtins, names[0], None)
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        if names[0] not in self._errors:
            self._errors[names[0]] = type(names[0], (self._error_class(names[1:]),), {})
        return self._errors[names[0]]


class Remote:
    """An object in the other process. It equals only one of its class with equal attributes."""

    _peer: Peer
    _number: int

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._peer.ask("call", self, arguments, keywords)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Remote):
            return self is other
        return bool(self._peer.ask("state", self) == self._peer.ask("state", other))

    def __hash__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take these for a pointer into this process
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._peer.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._peer.ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._peer.ask("setitem", self, key, value)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._peer.ask("isinstance", value, self)

    def __iter__(self) -> Iterator[Any]:
        return self._peer.ask("iter", self)

    def __next__(self) -> Any:
        return self._peer.ask("next", self)

    def __bool__(self) -> bool:
        return self._peer.ask("bool", self)

    def __len__(self) -> int:
        return self._peer.ask("len", self)

    def __str__(self) -> str:
        return self._peer.ask("str", self)

    def __repr__(self) -> str:
        return self._peer.ask("repr", self)


def _update(argument: Any, changed: Any) -> None:
    """Repeats here what the call did to its copy of an argument, such as sorting it in place."""
    if type(argument) is not type(changed):
        return
    if isinstance(argument, list | bytearray) and argument != changed:
        argument[:] = changed
    elif isinstance(argument, dict | set) and argument != changed:
        argument.clear()
        argument.update(changed)


def _give_up(reason: str) -> NoReturn:
    """Ends the process, since a test could catch any exception and go on to pass."""
    os.write(2, f"\n{reason}\n".encode())
    os._exit(1)
