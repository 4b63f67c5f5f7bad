"""Parses JSON strictly, and compares two values by their leaves."""

import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

Leaf = tuple[tuple[str | int, ...], str, Any]  # its path, its JSON type and its value


def parse(text: str) -> Any:
    """Raises ValueError for what is not JSON, which includes NaN and a key that is given twice."""
    try:
        return json.loads(
            text, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
        )
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def f1(reply: Any, gold: Any) -> float:
    """2 * shared leaves / (the reply's leaves + the gold's). A list's items match by position."""
    ours, theirs = set(_leaves(reply)), set(_leaves(gold))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def unordered_f1(reply: Sequence[Any], gold: Sequence[Any]) -> float:
    """As `f1`, but each item is matched with one of the other list, the most alike pairs first."""
    ours, theirs = ([set(_leaves(item)) for item in items] for items in (reply, gold))
    pairs = sorted(
        (-len(a & b) / len(a | b), i, j) for i, a in enumerate(ours) for j, b in enumerate(theirs)
    )
    matched: dict[int, int] = {}
    for _, i, j in pairs:
        if i not in matched and j not in matched.values():
            matched[i] = j
    shared = sum(len(ours[i] & theirs[j]) for i, j in matched.items())
    return 2 * shared / sum(map(len, ours + theirs)) if ours or theirs else 1.0


def _leaves(root: Any) -> Iterator[Leaf]:
    """An empty object or list is a leaf too. The type keeps `true` from being equal to 1."""
    waiting: list[tuple[tuple[str | int, ...], Any]] = [((), root)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict | list) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*path, key), item) for key, item in items]
        elif isinstance(value, str):
            yield path, "string", unicodedata.normalize("NFC", value)
        else:
            yield path, type_name(value), None if isinstance(value, dict | list) else value


def type_name(value: Any) -> str:
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    return names.get(type(value), "number")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number
