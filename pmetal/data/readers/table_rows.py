"""Rows from CSV and TSV. Cells stay text, so `007` and long integers keep their digits."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice, product

from pmetal.data.columns import GOLD, PROMPT, plain_name
from pmetal.data.rows import MAX_ROW_BYTES, BadRow, ColumnFlags, Row, Rows
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for one column, whose commas are text
_HEADER_WITHIN = 30  # lines
_HEADER_LENGTH = 10_000  # characters
_FENCE = re.compile(r"```\w*")
_ROUNDED = re.compile(r"-?\d[.,]\d+E\+(1[1-9]|[2-9]\d)")  # how Excel shows a long integer
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FORMULA_ERROR = re.compile(r"#(N/A|(REF|VALUE|NUM|DIV/0)!|NAME\?)")


def read_table(lines: Iterator[str], name: str, flags: ColumnFlags) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    prompts = {plain_name(column) for column in ([flags.prompt] if flags.prompt else PROMPT)}
    golds = {plain_name(column) for column in ([flags.gold] if flags.gold else GOLD)}
    head = list(islice(lines, _HEADER_WITHIN))
    if not head:
        return
    above, delimiter = _find_header(head, prompts, golds)
    records = _records(chain(head[above:], lines), delimiter, above)
    if not (first := next(records, None)):
        return
    number, header = first
    if isinstance(header, BadRow):
        raise InputError(f"{name} line {number}: {header}. Mend the header.")
    named = [column for column in header if column]
    if twice := [c for c in named if named.count(c) > 1 and plain_name(c) in prompts | golds]:
        raise InputError(f"{name} line {number} has two columns {twice[0]!r}. Rename one.")
    needed = max((i for i, c in enumerate(header) if plain_name(c) in prompts | golds), default=0)
    answers = [column for column in header if plain_name(column) in golds]
    warned = False
    for number, cells in records:
        if cells == header:  # files that were joined
            continue
        origin = f"{name} line {number}"
        try:
            row = _row(header, cells, needed, delimiter)
            for column in answers:
                written, row[column] = row[column], _answer(row[column], delimiter)
                if written != row[column] and not warned:
                    log.warning("%s: commas are read as decimal marks, as in %r.", origin, written)
                    warned = True
        except BadRow as fault:
            yield origin, fault
        else:
            yield origin, row


def _find_header(head: list[str], prompts: set[str], golds: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    cells = {
        delimiter: [_loose_cells(line[:_HEADER_LENGTH], delimiter) for line in head]
        for delimiter in _DELIMITERS
    }
    names = {d: [set(map(plain_name, line)) - {""} for line in cells[d]] for d in _DELIMITERS}

    def fit(above: int, delimiter: str) -> tuple[bool, bool, bool, int, int]:
        line, earlier = names[delimiter][above], names[delimiter][:above]
        # A title may be the one word "Problem", and so may a cell below a header that is not known.
        has_both = bool(line & prompts and line & golds)
        has_prompt = bool(line & prompts) and not any(2 <= len(line) <= len(e) for e in earlier)
        return has_both, has_prompt, bool(line), -above, len(cells[delimiter][above])

    above, delimiter = max(product(range(len(head)), _DELIMITERS), key=lambda pair: fit(*pair))
    return above, delimiter if delimiter in head[above] else _NO_DELIMITER


def _records(
    lines: Iterator[str], delimiter: str, above: int
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each record that is not empty, with its first line's number."""
    read: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            read.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = above + reader.line_num + 1
        read.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(read) > 1 or "end of data" in str(error) or "limit" in str(error):
                yield number, BadRow(f"a quoted cell is not closed properly ({error})")
                continue
            cells = _loose_cells(read[0], delimiter)
        cells = [cell.strip() for cell in cells]
        if any(cells) and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
            yield number, cells


def _loose_cells(line: str, delimiter: str) -> list[str]:
    """For a typed line: spaces after a closing quote, or a cell that only starts with a quote."""
    mark = re.escape(delimiter)
    cells = re.findall(
        rf' *"((?:[^"]|"")*)" *{mark}|([^{mark}]*){mark}', line.rstrip("\n") + delimiter
    )
    return [quoted.replace('""', '"') or bare for quoted, bare in cells]


def _row(header: list[str], cells: list[str] | BadRow, needed: int, delimiter: str) -> Row:
    if isinstance(cells, BadRow):
        raise cells
    width = max(i for i, column in enumerate(header, 1) if column)
    if len(cells) <= needed or any(cells[width:]):
        advice = f"; put quotes round a cell that holds {delimiter!r}" * (len(cells) > width)
        raise BadRow(f"the header has {width} columns and the row has {len(cells)}{advice}")
    return {c: cell for c, cell in zip(header, cells + [""] * width, strict=False) if c}


def _answer(cell: str, delimiter: str) -> str:
    """Undoes what a spreadsheet does to a number, where that can be done."""
    if _ROUNDED.fullmatch(cell):
        raise BadRow(f"a spreadsheet has rounded the answer to {cell}; format the column as text")
    if _FORMULA_ERROR.fullmatch(cell):
        raise BadRow(f"the answer is a spreadsheet's error, {cell}")
    if delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell):
        if _THOUSANDS.fullmatch(cell):
            readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
            raise BadRow(f"the answer {cell} could be {readings}; write the one that is meant")
        return cell.replace(".", "").replace(",", ".")
    return cell
