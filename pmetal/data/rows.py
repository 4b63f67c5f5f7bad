"""The types that file readers yield, and the size limits that they enforce."""

from collections.abc import Iterator
from typing import Any, NamedTuple

MIB = 2**20
MAX_ROW_BYTES = 32 * MIB
MAX_NESTING = 32
MAX_UNPACKED_BYTES = 4096 * MIB
MAX_GZIP_RATIO = 500  # text compresses about 4 to 1, and gzip cannot exceed 1032 to 1
SMALL_GZIP_BYTES = 64 * MIB  # a file that unpacks to less than this may have any ratio

TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES // MIB} MiB"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep"

Row = dict[str, Any]
_NESTED = (dict, list, tuple)


class BadRow(Exception):
    """A row cannot be used. The message gives the cause, and the caller adds the file and line."""


# Each row comes with its origin, such as "a.csv line 3". A reader yields a `BadRow` instead of
# raising it, so that the caller can skip that row and read on.
Rows = Iterator[tuple[str, Row | BadRow]]


class ColumnFlags(NamedTuple):
    """The columns named by --prompt-column and --response-column."""

    prompt: str | None = None
    gold: str | None = None


def checked(value: Any) -> Row | BadRow:
    """Returns the value if it is an object within the nesting limit, and a `BadRow` if not."""
    if isinstance(value, BadRow):
        return value
    if not isinstance(value, dict):
        return BadRow(f"a row must be an object with named columns, not {value!r:.40}")
    return BadRow(TOO_DEEP) if _deeper_than(value, MAX_NESTING) else value


def _deeper_than(value: Row | list[Any] | tuple[Any, ...], levels: int) -> bool:
    if levels == 0:
        return True
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _NESTED) and _deeper_than(item, levels - 1):
            return True
    return False
