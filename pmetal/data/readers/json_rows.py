"""Reads rows from JSON Lines, from a JSON array, or from an object that wraps the rows."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from pmetal.data.rows import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, BadRow, Row, Rows, checked
from pmetal.errors import InputError

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_STRING_OR_EXTRA = re.compile(
    r"""("(?>(?:[^"\\]++|\\.)*)"?)|,(?=\s*+[}\]])|//.*|^[ \t]*+(?:#|```).*""", re.MULTILINE
)


def _number(text: str) -> float | str:
    """Parses a decimal number, but keeps it as text if a float would lose digits."""
    value = float(text)
    return value if repr(value) == text or Decimal(repr(value)) == Decimal(text) else text


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        for key, value in pairs:
            if row[key] is not value and row[key] != value:
                raise BadRow(f"the key {key!r:.40} appears twice, with different values")
    return row


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object, strict=False)


def without_extras(text: str) -> str:
    """Replaces comments, Markdown fences and trailing commas with spaces, keeping positions."""
    return _STRING_OR_EXTRA.sub(lambda match: match[1] or " " * len(match[0]), text)


def read_lines(lines: Iterable[str], name: str) -> Rows:
    """Reads JSON Lines. A line that is not valid JSON is one bad row."""
    for number, line in enumerate(lines, 1):
        row = _line(line)
        if isinstance(row, BadRow):
            row = _line(without_extras(line))
        if row is not None:
            yield f"{name} line {number}", row


def _line(line: str) -> Row | BadRow | None:
    if not (line := line.strip().removesuffix(",")):
        return None
    try:
        value, end = _decode(line, 0)
    except BadRow as fault:
        return fault
    if end < len(line):
        return BadRow(f"text follows the row at column {end + 1}; put each row on its own line")
    return checked(value)


def read_document(text: str, name: str) -> Rows:
    """Reads JSON whose rows may span several lines. A syntax error stops the whole file."""
    text = without_extras(text)
    start = _skip(text, 0)
    if text.startswith("{", start):
        line, value, end = next(_values(text, start, name, inside_array=False))
        if _skip(text, end) == len(text) and (rows := _unwrap(value, name)) is not None:
            for number, row in enumerate(rows, 1):
                yield f"{name} row {number}", checked(row)
            return
    inside_array = text.startswith("[", start)
    previous = 0
    for number, (line, value, end) in enumerate(_values(text, start, name, inside_array), 1):
        too_large = end - previous > MAX_ROW_BYTES
        yield (
            f"{name} row {number} (line {line})",
            checked(BadRow(TOO_LARGE) if too_large else value),
        )
        previous = end


def _values(text: str, at: int, name: str, inside_array: bool) -> Iterator[tuple[int, Any, int]]:
    """Yields each value with the number of its first line and the offset of its end."""
    line, counted = 1, 0
    at += inside_array
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if inside_array and text[at] == "]":
            if _skip(text, at + 1) < len(text):
                raise InputError(f"{name} line {line}: text follows the array. Keep one array.")
            return
        try:
            value, at = _decode(text, at)
        except BadRow as fault:
            where = getattr(fault.__context__, "lineno", line)
            raise InputError(f"{name} line {where}: {fault}. Fix that line.") from None
        yield line, value, at
    if inside_array:
        raise InputError(f"{name} ends before its closing ]. Is the file cut short?")


def _skip(text: str, at: int) -> int:
    match = _BETWEEN_VALUES.match(text, at)
    return match.end() if match else at


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        if cause.startswith("Invalid \\"):
            cause += "; write each backslash as \\\\"
        raise BadRow(f"not valid JSON at column {error.colno} ({cause})") from error
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except (ValueError, ArithmeticError):
        raise BadRow("a number is too long to read; put it in quotes") from None


def _unwrap(document: Row, name: str) -> list[Any] | None:
    """Returns the rows under one key, by id or by column, or None if the object is one row."""
    lists = [key for key, value in document.items() if _holds_rows(value)]
    if len(lists) > 1:
        raise InputError(f"{name} has rows under each of {lists!r:.200}. Give each its own file.")
    if lists:
        return document[lists[0]]
    columns = list(document.values())
    if not columns:
        return None
    if all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        if not all(key.isdigit() for key in columns[0]):
            return columns  # rows by id
        return [{key: column[index] for key, column in document.items()} for index in columns[0]]
    if all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns) and not any(
        map(_holds_messages, columns)
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return None


def _holds_rows(value: Any) -> bool:
    is_objects = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_objects and not _holds_messages(value)


def _holds_messages(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and not {"role", "from"}.isdisjoint(value[0])
