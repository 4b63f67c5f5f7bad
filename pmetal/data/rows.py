"""What every reader yields, and the limits that it keeps to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

MIB = 2**20
MAX_ROW_BYTES = 32 * MIB
MAX_NESTING = 32
MAX_UNPACKED_BYTES = 4096 * MIB
MAX_GZIP_RATIO = 500  # text packs about 4 to 1; gzip's own ceiling is 1032
SMALL_GZIP_BYTES = 64 * MIB  # up to here, any ratio is harmless

TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES // MIB} MiB"
TOO_DEEP = f"the row is nested more than {MAX_NESTING} deep"

Row = dict[str, Any]
_NESTED = (dict, list, tuple)


class BadRow(Exception):
    """One row cannot be used. Its text is the cause; whoever knows the origin adds that."""


# A reader yields a `BadRow` where raising it would end the generator, and with it the skipping.
Rows = Iterator[tuple[str, Row | BadRow]]


class ColumnFlags(NamedTuple):
    """The columns that the user named."""

    prompt: str | None = None
    gold: str | None = None


def checked(value: Any) -> Row | BadRow:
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
