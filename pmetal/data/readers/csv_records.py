"""Splits the lines of a CSV or TSV file into records, and recovers from stray quotes."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from pmetal.data.latex import restore_latex
from pmetal.data.rows import MAX_ROW_BYTES, BadRow

_UNCLOSED = "a quoted cell is not closed properly; close it, and double any quote inside it"
_MERGED = (
    "a quote opens a cell that runs to line {}, over lines that look like rows; remove the stray "
    "quote or, if they are one cell, save the file as JSONL"
)
_UNOPENED = "a cell ends with a quote that is not opened on this line"
_DECORATION = re.compile(r"```\w*|\|( *:?-{3,}:? *\|)+")  # Markdown's fence, and its header rule
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Record(NamedTuple):
    """One row of a table, which spans several lines if a quoted cell does."""

    line: int  # the number of its first line
    text: str
    cells: list[str] | BadRow


def read_records(lines: Iterator[str], delimiter: str, number: int) -> Iterator[Record]:
    """Yields the records that are not blank, starting with the header on line `number`.

    A stray quote makes one cell swallow the lines after it. In that case only the line with the
    quote is a bad record, and the swallowed lines are read again.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    consumed: list[str] = []
    returned: list[str] = []
    header: Record | None = None
    has_stray_quote = False

    def next_line() -> str | None:
        if (line := returned.pop() if returned else next(lines, None)) is not None:
            consumed.append(line)
        return line

    while True:
        consumed.clear()
        cells = _parse(iter(next_line, None), delimiter, consumed)
        if not consumed:
            return
        if header and len(consumed) > 1 and _are_rows(consumed, cells, header, delimiter):
            cells = BadRow(_MERGED.format(number + len(consumed) - 1))
        if isinstance(cells, BadRow):
            has_stray_quote = True
            # Only the last swallowed line can open a cell of several lines. Any earlier one would
            # have closed the stray quote.
            if len(consumed) > 1:
                returned.append(consumed.pop())
            parsed = [(line, _parse(iter([line]), delimiter, [line])) for line in consumed[1:]]
            parsed.insert(0, (consumed[0], cells))
        else:
            parsed = [("".join(consumed), cells)]
        for text, cells in parsed:
            if isinstance(cells, list):
                is_padded = header is None or f" {delimiter}" in header.text
                cells = [c if c == c.strip() else _trimmed(c, text, is_padded) for c in cells]
                if has_stray_quote and _has_unopened_quote(cells, text):
                    cells = BadRow(_UNOPENED)
            is_blank = isinstance(cells, list) and not any(map(str.strip, cells))
            if not is_blank and not _DECORATION.fullmatch(text.strip()):
                yield (record := Record(number, text, cells))
                header = header or record
            number += text.count("\n")


def split_loosely(line: str, delimiter: str) -> list[str]:
    """Splits one typed line, which may have spaces after a closing quote or an unpaired quote."""
    mark = re.escape(delimiter)
    cells = re.findall(
        rf' *"((?:[^"]|"")*)" *{mark}|([^{mark}]*){mark}', line.rstrip("\n") + delimiter
    )
    return [quoted.replace('""', '"') or bare for quoted, bare in cells]


def _parse(lines: Iterator[str], delimiter: str, consumed: list[str]) -> list[str] | BadRow:
    """Parses one record. `consumed` holds the lines that it has taken from `lines`."""
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        if len(consumed) > 1 or "end of data" in str(error) or "limit" in str(error):
            return BadRow(_UNCLOSED)
        return split_loosely(consumed[0], delimiter)


def _trimmed(cell: str, text: str, is_padded: bool) -> str:
    """Strips an unquoted cell's leading space, and its trailing space if the columns are padded.

    CSV writers do not quote a cell for its trailing space, so elsewhere that is part of the text.
    """
    if cell.isspace():
        return ""
    if '"' + cell.replace('"', '""') + '"' in text:
        return cell
    cell = cell.rstrip() if is_padded else cell
    return cell if restore_latex(cell)[0] == "\\" else cell.lstrip()


def _has_unopened_quote(cells: list[str], text: str) -> bool:
    """Detects the last line of a damaged multi-line cell. A quote after a digit means inches."""
    return any(
        cell.count('"') % 2 and re.search(r'\D"$', cell) and cell.replace('"', '""') not in text
        for cell in cells
    )


def _are_rows(lines: list[str], cells: list[str] | BadRow, header: Record, delimiter: str) -> bool:
    """Tells whether the lines of a well-formed record are really rows between two stray quotes."""
    if isinstance(cells, BadRow) or isinstance(header.cells, BadRow) or len(header.cells) < 2:
        return False
    width, is_spaced = len(header.cells), f"{delimiter} " in header.text
    if delimiter not in lines[0] or delimiter not in lines[-1]:
        return False
    rows = [split_loosely(line, delimiter) for line in lines if line.strip()]

    def is_row(row: list[str]) -> bool:
        # A comma in prose has a space after it, and one in a formula or in code is in brackets.
        return (
            len(row) == width
            and bool(row[0].strip('" '))
            and bool("".join(row[1:]).strip('" '))
            and (is_spaced or not any(cell.startswith(" ") for cell in row[1:]))
            and all(sum(map(c.count, "([{")) == sum(map(c.count, ")]}")) for c in row)
        )

    if len(rows) < 2 or not (is_row(rows[0]) and is_row(rows[-1])):
        return False
    ends_in_inches = any(re.search(r'\d"$', cell) for cell in rows[-1][:-1])
    if sum(map(is_row, rows)) < 0.8 * len(rows):  # the rows between may be damaged too
        return ends_in_inches and _has_number_column([rows[0], rows[-1]])
    swallowed = (len(rows) - 1) * (width - 1)  # delimiters
    if len(cells) != width or (swallowed >= 3 and not is_spaced):
        return True
    # One or two delimiters inside a cell are common, so these need more evidence.
    if re.search(r"\d,\d{3}\b", lines[0]):
        return False
    return (ends_in_inches and " " not in rows[0][-1].strip()) or _has_number_column(rows)


def _has_number_column(rows: list[list[str]]) -> bool:
    return any(
        all(_NUMBER.fullmatch(cell.strip('" ')) for cell in column)
        for column in zip(*rows, strict=False)
    )
