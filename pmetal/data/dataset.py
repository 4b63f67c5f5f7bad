"""Loading a dataset: every row becomes a problem, is counted as skipped, or stops the run."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pmetal.config.sections import DataSettings
from pmetal.data.rows import MAX_ROW_BYTES, TOO_LARGE, BadRow, ColumnFlags, Row
from pmetal.data.shapes import Recogniser
from pmetal.data.sources import open_source
from pmetal.errors import InputError
from pmetal.records import Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    problems: Sequence[Problem]
    name: str
    columns: str  # a sentence that says which columns were taken
    fingerprint: str  # of the content, wherever it lies; image files count by their written paths
    skipped: int = 0
    split: str | None = None  # None if the source has no splits


def load_dataset(
    settings: DataSettings,
    *,
    held_out: str | list[Row] | None = None,
    default_splits: tuple[str, ...] = ("train",),
    is_raw: bool = False,
) -> Dataset:
    """`held_out` is read in place of `settings.dataset`, from its test or validation split.

    A source may end in a split of its own, as `org/name:test[:50]` does.
    """
    source = open_source(settings, held_out, default_splits)
    recogniser = Recogniser(ColumnFlags(settings.prompt_column, settings.response_column), is_raw)
    bad_rows = _BadRows(settings.skip_bad_rows)
    problems, digest = [], hashlib.sha256()
    for origin, row, locate in source.entries:
        if isinstance(row, BadRow):
            bad_rows.add(origin, row)
            continue
        try:
            problem = recogniser.problem(row, origin, locate)
            digest.update(_content(problem))
        except BadRow as fault:
            bad_rows.add(origin, fault)
        else:
            problems.append(problem)
    if not problems:
        cause = (
            f"The first fault: {bad_rows.first}" if bad_rows.count else "Check it, and any slice"
        )
        raise InputError(f"{source.name} has no rows to use. {cause}.")
    columns = recogniser.sentence()
    digest.update(columns.encode())
    log.info("%s: %d problems. %s", source.name, len(problems), columns)
    bad_rows.report()
    no_gold = [problem.origin for problem in problems if problem.gold is None]
    if no_gold and any(use == "gold answer" for use, _ in recogniser.taken):
        log.warning(
            "%d of %d rows have no gold answer (the cell is empty, or holds several values), so "
            "`accuracy` cannot grade them. The first is %s.",
            *(len(no_gold), len(problems), no_gold[0]),
        )
    return Dataset(
        tuple(problems), source.name, columns, digest.hexdigest()[:16], bad_rows.count, source.split
    )


@dataclass
class _BadRows:
    skip: bool
    count: int = 0
    first: str = ""

    def add(self, origin: str, fault: BadRow) -> None:
        if not self.skip:
            raise InputError(f"{origin}: {fault}. Mend it, or give --skip-bad-rows.") from None
        self.count += 1
        self.first = self.first or f"{origin}: {fault}"

    def report(self) -> None:
        if self.count:
            log.warning("Bad rows skipped: %d. The first is %s.", self.count, self.first)


def _stand_in(value: Any) -> str:
    """For what JSON cannot spell. An object's default repr holds its address, which varies."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, skipkeys=True, default=_stand_in
)


def _content(problem: Problem) -> bytes:
    """The row as written, which with the columns taken decides all the rest of the problem."""
    row = problem.columns
    cells = [cell if type(cell) is str else _ENCODER.encode(cell) for cell in row.values()]
    if problem.images:
        cells += map(_stand_in, problem.images)
    try:
        content = "\x1f".join([*map(str, row), *cells, "\x1e"]).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end].rpartition("\x1f")[2]
        raise BadRow(f"{near!a} is not valid Unicode; save the file as UTF-8") from None
    if len(content) > MAX_ROW_BYTES:
        raise BadRow(TOO_LARGE)
    return content
