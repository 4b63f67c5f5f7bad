"""Reads rows from CSV and TSV. Cells stay text, so `007` and long integers keep their digits."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, product

from pmetal.data.columns import GOLD, PROMPT, plain_name
from pmetal.data.readers import spreadsheet
from pmetal.data.readers.csv_records import Record, read_records, split_loosely
from pmetal.data.rows import BadRow, ColumnFlags, Row, Rows
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_HEADER_WITHIN = 30  # lines
_HEADER_LENGTH = 10_000  # characters
_SAMPLE_ROWS = 2000  # these first rows show how the table is written
_NOTES = re.compile(r"(note|comment|remark|explanation|hint)s?")


def read_table(lines: Iterator[str], name: str, flags: ColumnFlags) -> Rows:
    """Finds the header and the delimiter, and yields the rows below the header."""
    prompts = {plain_name(column) for column in ([flags.prompt] if flags.prompt else PROMPT)}
    golds = {plain_name(column) for column in ([flags.gold] if flags.gold else GOLD)}
    if not (head := list(islice(lines, _HEADER_WITHIN))):
        return
    above, delimiter = _find_header(head, prompts, golds)
    records = read_records(chain(head[above:], lines), delimiter, above + 1)
    if not (header := next(records, None)):
        return
    sample = list(islice(records, _SAMPLE_ROWS))
    table = _Table(name, header, sample, delimiter, prompts, golds)
    for number, line in enumerate(head[:above], 1):
        if table.looks_like_row(split_loosely(line, delimiter)):
            yield (
                f"{name} line {number}",
                BadRow(f"the row is above the header, on line {above + 1}"),
            )
    for record in chain(sample, records):
        if not table.is_header(record):
            try:
                yield f"{name} line {record.line}", table.row(record)
            except BadRow as fault:
                yield f"{name} line {record.line}", fault


def _find_header(head: list[str], prompts: set[str], golds: set[str]) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter."""
    cells = {
        delimiter: [split_loosely(line[:_HEADER_LENGTH], delimiter) for line in head]
        for delimiter in _DELIMITERS
    }
    names = {d: [set(map(plain_name, line)) - {""} for line in cells[d]] for d in _DELIMITERS}

    def fit(above: int, delimiter: str) -> tuple[bool, bool, bool, int, int]:
        line, earlier = names[delimiter][above], names[delimiter][:above]
        # The word "Problem" alone may be a title, or a cell below a header with unknown names.
        has_both = bool(line & prompts and line & golds)
        has_prompt = bool(line & prompts) and not any(2 <= len(line) <= len(e) for e in earlier)
        return has_both, has_prompt, bool(line), -above, len(cells[delimiter][above])

    above, delimiter = max(product(range(len(head)), _DELIMITERS), key=lambda pair: fit(*pair))
    return above, delimiter if delimiter in head[above] else _NO_DELIMITER


class _Table:
    """Turns records into rows, and refuses those whose cells are damaged or in the wrong column."""

    def __init__(
        self,
        name: str,
        header: Record,
        sample: list[Record],
        delimiter: str,
        prompts: set[str],
        golds: set[str],
    ) -> None:
        if isinstance(header.cells, BadRow):
            raise InputError(f"{name} line {header.line}: {header.cells}. Fix the header.")
        self._name, self._delimiter = name, delimiter
        self._columns = columns = [cell.strip() for cell in header.cells]
        self._names = names = list(map(plain_name, columns))
        self._prompts = [i for i, column in enumerate(names) if column in prompts]
        self._golds = [i for i, column in enumerate(names) if column in golds]
        for i in self._prompts + self._golds:
            if columns.count(columns[i]) > 1:
                raise InputError(
                    f"{name} line {header.line} has two columns {columns[i]!r}. Rename one."
                )
        self._known = prompts, golds
        self._width = max(i for i, column in enumerate(columns, 1) if column)
        self._last = max(self._prompts + self._golds, default=0)  # a row may omit later cells
        self._has_warned = False

        rows = [
            (r.text, r.cells) for r in sample if isinstance(r.cells, list) and not self.is_header(r)
        ]
        lengths = Counter(sorted(len(cells) for _, cells in rows)).most_common(1)
        self._usual_length = max(len(columns), lengths[0][0] if lengths else 0)
        answers = [cells[i].strip() for _, cells in rows for i in self._golds if i < len(cells)]
        self._answers = spreadsheet.AnswerFormat.infer(answers, delimiter)
        spaces = Counter(i for text, cells in rows for i in _spaced_cells(text, cells))
        self._usually_spaced = set(_spaced_cells(header.text, columns))
        self._usually_spaced |= {i for i, count in spaces.items() if count > max(1, len(rows) / 2)}
        # A cell that an unquoted comma pushes past the prompt and answer lands in this column.
        spare = ["".join(cells[self._last + 1 : self._last + 2]) for _, cells in rows]
        numbers = list(filter(spreadsheet.is_number, spare))
        self._spare_is_notes = bool(_NOTES.fullmatch("".join(names[self._last + 1 :][:1])))
        self._spare_is_text = 2 * len(numbers) <= len(rows) or (
            self._spare_is_notes and len(numbers) < 3
        )

    def is_header(self, record: Record) -> bool:
        """Detects a repeated header, as concatenated files have, and refuses a different one."""
        cells = record.cells
        if isinstance(cells, BadRow):
            return False
        if (cells := list(map(str.strip, cells))) == self._columns:
            return True
        if any(map(set(map(str.lower, cells)).isdisjoint, self._known)):
            return False
        if list(map(plain_name, cells)) == self._names:
            return True
        if not set(map(plain_name, cells)) & set(self._names) - {""} or any(
            map(str.isdigit, cells)
        ):
            return False
        raise InputError(
            f"{self._name} line {record.line} is a second header, with other columns. "
            "Save each table in its own file."
        )

    def looks_like_row(self, cells: list[str]) -> bool:
        """Tells a row from a title, for a line above the header."""
        if len(cells) != len(self._columns) or not (self._prompts and self._golds):
            return False
        prompt, gold = cells[self._prompts[0]].strip(), cells[self._golds[0]].strip()
        is_sentence = prompt.count(" ") >= 3 or prompt.endswith("?")
        return is_sentence and (spreadsheet.is_number(gold) or (bool(gold) and "?" in prompt))

    def row(self, record: Record) -> Row:
        cells = record.cells
        if isinstance(cells, BadRow):
            raise cells
        advice = f"put quotes around a cell that holds {self._delimiter!r}"
        is_long = len(cells) > self._usual_length and any(cells[self._last + 1 :])
        if len(cells) <= self._last or any(cells[self._width :]) or is_long:
            cause = f"the header has {self._width} columns and the row has {len(cells)}"
            raise BadRow(f"{cause}; {advice}" if len(cells) > self._width else cause)
        if spreadsheet.is_total(cells):
            raise BadRow("the row is a spreadsheet's total, not a problem")
        if self._delimiter == "," and (text := self._split_text(record.text, cells)):
            raise BadRow(
                f"{text!r} is read as two cells; {advice}, or around each of them if they are two"
            )
        cells = cells + [""] * (self._width - len(cells))
        for i in self._prompts:
            spreadsheet.check_prompt(cells[i])
        for i in self._golds:
            written, cells[i] = cells[i], self._answers.read(cells[i])
            if "," in written and "," not in cells[i] and not self._has_warned:
                log.warning(
                    "%s line %d: commas are read as decimal marks, as in %r.",
                    *(self._name, record.line, written),
                )
                self._has_warned = True
        return {column: cell for column, cell in zip(self._columns, cells, strict=False) if column}

    def _split_text(self, text: str, cells: list[str]) -> str | None:
        """Returns the text around an unquoted comma that seems to have split one cell in two."""
        spaced = _spaced_cells(text, cells)
        for i in spaced:
            before, after = cells[i - 1].rstrip(), cells[i].rstrip()
            if i > self._last + 1 or i in self._usually_spaced or before.endswith((*"?.!:=",)):
                continue
            is_answer_and_note = spreadsheet.is_number(before) and not spreadsheet.is_number(after)
            if after.endswith("?") or (len(spaced) < len(cells) - 1 and not is_answer_and_note):
                return f"{before[-20:]}, {after[:20]}"
        spare = cells[self._last + 1] if len(cells) > self._last + 1 else ""
        if self._spare_is_text and spreadsheet.is_number(spare):
            digits = r"\d" if self._spare_is_notes else r"\d{3}\b"
            for i in range(min(self._prompts + self._golds, default=0), self._last + 1):
                joined = f"{cells[i][-20:]},{cells[i + 1][:20]}"
                if cells[i][-1:].isdigit() and re.match(digits, cells[i + 1]) and joined in text:
                    return joined
        return None


def _spaced_cells(text: str, cells: list[str]) -> list[int]:
    """Returns the indices of the cells that follow a comma and a space, with no quote beside."""
    unquoted = '"'.join(text.split('"')[::2])
    if ", " not in unquoted or len(written := unquoted.split(",")) != len(cells):
        return []
    return [
        i
        for i in range(1, len(cells))
        if written[i].startswith(" ")
        and cells[i]
        and '"' not in written[i - 1][-1:] + written[i][:2]
    ]
