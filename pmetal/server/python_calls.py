"""Parses tool calls in Python's syntax. Arguments must be literals, and nothing is evaluated."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from pmetal.records import Message

_NAME = re.compile(r"\s*([\w.-]+)\(")
_KEY = re.compile(r"\s*([\w.-]+)\s*=")
_SEPARATOR = re.compile(r"\s*,?\s*")
# A string, a word or any other character.
_PIECE = re.compile(r"""(?P<string>(\'{3}|"{3}|['"])(?:\\.|[^\\])*?\2)|\w+|[^'"]""", re.DOTALL)
_JSON_NAMES = {"true": "True", "false": "False", "null": "None"}


def parse_python_calls(text: str, tools: Sequence[Message] = ()) -> list[Message]:
    """Reads `[f(a=1), g()]`, or calls with a line each. Raises if any part is something else.

    Names are not left to Python's parser, since a tool may be `get-time` and an argument `from`.
    """
    text = text.strip()
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    calls, at = [], 0
    while at < len(text):
        if not (name := _NAME.match(text, at)):
            raise ValueError("a call has no name")
        arguments, at = {}, _skip(text, name.end())
        while key := _KEY.match(text, at):
            arguments[key[1]], at = _literal(text, key.end())
            at = _skip(text, at)
        if not text.startswith(")", at):
            raise ValueError("an argument has no name")
        calls.append({"name": name[1], "arguments": arguments})
        at = _skip(text, at + 1)
    return calls


def _skip(text: str, at: int) -> int:
    return _SEPARATOR.match(text, at).end()  # type: ignore[union-attr]


def _literal(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. It may be JSON, or hold line breaks."""
    pieces, depth = [], 0
    while (piece := _PIECE.match(text, at)) and (depth or piece[0] not in (",", ")")):
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
        pieces.append(
            piece[0].replace("\n", "\\n")
            if piece["string"]
            else _JSON_NAMES.get(piece[0], piece[0])
        )
        at = piece.end()
    return ast.literal_eval("".join(pieces).strip()), at
