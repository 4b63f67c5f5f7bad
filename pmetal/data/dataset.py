"""Loads a dataset. Each row becomes a problem, is counted as skipped, or stops the run."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pmetal.config.sections import DataSettings
from pmetal.data.row_view import SourceRow, View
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
    columns: str  # tells the user which columns were used, and which the model will not see
    fingerprint: str  # a hash of the rows, their images' bytes and the choice of columns
    skipped: int = 0
    split: str | None = None  # None if the source has no splits
    read_unsliced: Callable[[], Iterator[Problem]] | None = None  # if `problems` are a slice

    def whole_split(self) -> Iterator[Problem]:
        """Also yields the problems that a slice left out. They are read only when asked for."""
        yield from self.read_unsliced() if self.read_unsliced else self.problems


def load_dataset(
    settings: DataSettings,
    *,
    held_out: str | list[Row] | None = None,
    default_splits: tuple[str, ...] = ("train",),
    needs_prompt: bool = True,
    view: View = SourceRow.problem,
) -> Dataset:
    """Reads `settings.dataset`, or else the test or validation split of `held_out`.

    A source's name may end in a split, as `org/name:test[:50]` does.
    """
    source = open_source(settings, held_out, default_splits)
    recogniser = Recogniser(
        ColumnFlags(settings.prompt_column, settings.response_column), needs_prompt
    )
    bad_rows = _BadRows(settings.skip_bad_rows)
    problems, digest = [], hashlib.sha256()
    hash_image = functools.cache(_hash_file)
    for origin, row, locate in source.entries:
        if isinstance(row, BadRow):
            bad_rows.add(origin, row)
            continue
        try:
            problem = view(SourceRow(row, origin, locate, recogniser))
            digest.update(_content(problem, hash_image))
        except BadRow as fault:
            bad_rows.add(origin, fault)
        else:
            problems.append(problem)
    if not problems:
        cause = (
            f"The first fault: {bad_rows.first}" if bad_rows.count else "Check it, and any slice"
        )
        raise InputError(f"{source.name} has no rows to use. {cause}.")
    columns = recogniser.uses.describe()
    digest.update(json.dumps(recogniser.uses.choice()).encode())
    log.info("%s: %d problems. %s", source.name, len(problems), columns)
    bad_rows.report()
    no_gold = [problem.origin for problem in problems if problem.gold is None]
    if no_gold and recogniser.uses.has("gold answer") and view is SourceRow.problem:
        log.warning(
            "%d of %d rows have no gold answer (the cell is empty), so `accuracy` cannot grade "
            "them. The first is %s.",
            *(len(no_gold), len(problems), no_gold[0]),
        )

    def read_unsliced() -> Iterator[Problem]:
        fresh = Recogniser(recogniser.flags)
        for origin, row, locate in open_source(settings, held_out, default_splits, True).entries:
            if not isinstance(row, BadRow):
                with contextlib.suppress(BadRow):
                    yield view(SourceRow(row, origin, locate, fresh))

    return Dataset(
        *(tuple(problems), source.name, columns, digest.hexdigest()[:16], bad_rows.count),
        split=source.split,
        read_unsliced=read_unsliced if source.is_sliced else None,
    )


@dataclass
class _BadRows:
    skip: bool
    count: int = 0
    first: str = ""

    def add(self, origin: str, fault: BadRow) -> None:
        if not self.skip:
            raise InputError(f"{origin}: {fault}. Fix it, or give --skip-bad-rows.") from None
        self.count += 1
        self.first = self.first or f"{origin}: {fault}"

    def report(self) -> None:
        if self.count:
            log.warning("Bad rows skipped: %d. The first is %s.", self.count, self.first)


def _hash_file(path: Path) -> str:
    """A hash of an image file's bytes. A file that cannot be read is reported later, by name."""
    try:
        if path.is_file():  # reading a pipe or a device might never end
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        pass
    return ""


def _stable_text(value: Any) -> str:
    """Text for a value that JSON cannot hold. It leaves out memory addresses, which vary."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, set | frozenset):
        return str(sorted(map(str, value)))
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, skipkeys=True, default=_stable_text
)


def _content(problem: Problem, hash_image: Callable[[Path], str]) -> bytes:
    """What the fingerprint covers of one problem: its row as written, and its images."""
    row = problem.columns
    cells = [cell if type(cell) is str else _ENCODER.encode(cell) for cell in row.values()]
    if problem.images:
        cells += [hash_image(i) if isinstance(i, Path) else _stable_text(i) for i in problem.images]
    try:
        content = "\x1f".join([*map(str, row), *cells, "\x1e"]).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end].rpartition("\x1f")[2]
        raise BadRow(f"{near!a} is not valid Unicode; save the file as UTF-8") from None
    if len(content) > MAX_ROW_BYTES:
        raise BadRow(TOO_LARGE)
    return content
