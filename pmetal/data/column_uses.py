"""Records what each column of a dataset was used for, to tell the user."""

import re
from dataclasses import dataclass, field
from typing import Any

from pmetal.data.columns import Address, first_filled, unpacked
from pmetal.data.rows import BadRow, Row

# A dataset's fingerprint refers to a use by its position here, so a new use goes at the end.
_USES = (
    *("prompt", "gold answer", "prompt's input", "prompt's context", "system prompt"),
    *("options", "tools", "images", "thinking", "reply"),
    *("tests", "database", "hint"),
)
_LETTER = re.compile(r"[^\W\d_]")
_MOST_LISTED = 12


@dataclass
class ColumnUses:
    _taken: dict[tuple[str, str], None] = field(default_factory=dict)  # (use, column), in order
    _with_text: dict[str, None] = field(default_factory=dict)
    _settled: set[str] = field(default_factory=set)  # columns that are used, or known to hold text

    def add(self, use: str, column: str) -> None:
        if (use, column) not in self._taken:
            self._taken[use, column] = None
            self._settled.add(column)

    def take(self, row: Row, addresses: tuple[Address, ...], use: str) -> Any:
        """The value of the first of these cells that is filled, or None. Records its use."""
        column, value = first_filled(row, addresses)
        if column:
            self.add(use, column)
        return value

    def note_text(self, row: Row) -> None:
        """Records which of the row's unused columns hold text."""
        for column in row:
            if column not in self._settled and _has_text(row[column]):
                self._with_text[column] = None
                self._settled.add(column)

    def has(self, use: str) -> bool:
        return any(use == taken for taken, _ in self._taken)

    def choice(self) -> list[tuple[int, str]]:
        """Which column had which use, in a form that does not depend on any message's wording."""
        return sorted((_USES.index(use), column) for use, column in self._taken)

    def describe(self) -> str:
        """Says which columns were used, and which columns with text were not."""
        columns: dict[str, list[str]] = {"prompt": []}
        for use, column in self._taken:
            columns.setdefault(use, []).append(repr(column))
        uses = [
            f"the {use} from {(', ' if use == 'options' else ' or ').join(names)}"
            for use, names in columns.items()
        ]
        ending = "" if "gold answer" in columns else "; no column gives a gold answer"
        text = f"Took {', '.join(uses)}{ending}."
        used = {name for _, column in self._taken for name in (column, column.partition(".")[0])}
        unseen = [f"{column!r:.60}" for column in self._with_text if column not in used]
        if len(unseen) > _MOST_LISTED:
            unseen[_MOST_LISTED:] = [f"and {len(unseen) - _MOST_LISTED} more"]
        return f"{text} The model will not see {', '.join(unseen)}." if unseen else text


def _has_text(value: Any) -> bool:
    """Whether the value holds words. A table stores numbers and lists of them as strings too."""
    if isinstance(value, str):
        if not _LETTER.search(value) or value.lower() in ("true", "false"):
            return False
        try:
            inner = unpacked(value)
        except BadRow:
            return True
        return inner is value or _has_text(inner)
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_text, value))
