"""Lets a reward read a row in its own way, as when its gold is a query and its prompt a schema."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pmetal.data.columns import PROMPT, find_address, first_filled, is_empty, plain_name
from pmetal.data.conversation import Locate
from pmetal.data.rows import BadRow, ColumnFlags, Row
from pmetal.data.shapes import Recogniser
from pmetal.records import Problem

_ONLY_BESIDE_GOLD = ("text", "sentence")
_NO_PROMPT = "(no prompt)"


@dataclass(frozen=True)
class SourceRow:
    """A row as it was written, with the means to make a problem of it."""

    cells: Row
    origin: str
    locate: Locate  # finds a file that the row names, and refuses one outside the dataset
    recogniser: Recogniser
    needs_prompt: bool = True  # saved completions may come without theirs

    def find(self, *names: str) -> tuple[str, Any]:
        """The name and value of the first of these columns that is filled, or ("", None)."""
        found = (find_address(name, tuple(self.cells)) for name in names)
        return first_filled(self.cells, tuple(filter(None, found)))

    def take(self, use: str, *names: str) -> Any:
        """As `find`, but returns only the value, and records what its column was used for."""
        column, value = self.find(*names)
        if column:
            self.recogniser.uses.add(use, column)
        return value

    def problem(self) -> Problem:
        """The row as every command reads it when no reward has a view of its own."""
        return self._problem(self.recogniser.flags)

    def with_gold(self, *names: str) -> tuple[Problem, Any]:
        """The problem whose gold is in the first of these columns, and that cell as written.

        The user's column flags come first. The cell is None if the row fills none of them.
        """
        flags = self.recogniser.flags
        names = tuple(name for name in names if plain_name(name) != plain_name(flags.prompt))
        column, cell = self.find(*([flags.gold] if flags.gold else names))
        prompt = flags.prompt
        if not prompt and not column and self.find(*PROMPT)[0] == self.find(*_ONLY_BESIDE_GOLD)[0]:
            prompt = self.find(*_ONLY_BESIDE_GOLD)[0] or None
        return self._problem(ColumnFlags(prompt, flags.gold or column or None)), cell

    def _problem(self, flags: ColumnFlags) -> Problem:
        recogniser, cells = replace(self.recogniser, flags=flags), self.cells
        prompts = [
            x for name, x in cells.items() if name != flags.gold and plain_name(name) in PROMPT
        ]
        if self.needs_prompt or flags.prompt or not all(map(is_empty, prompts)):
            return recogniser.problem(cells, self.origin, self.locate)
        gold = recogniser.problem(cells | {"prompt": _NO_PROMPT}, self.origin, self.locate).gold
        return Problem("", gold, self.origin, cells)

    def missing(self, what: str, *names: str) -> BadRow:
        """The error for a row that fills none of these columns."""
        listed = " or ".join(map(repr, names))
        return BadRow(f"no {what} in a column {listed}, among {list(self.cells)!r:.200}")


View = Callable[[SourceRow], Problem]
