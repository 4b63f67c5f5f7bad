"""Opens the dataset that the user named: a file, a folder, a Hub id or a list of rows."""

import difflib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pmetal.config.sections import DataSettings
from pmetal.data.columns import plain_name
from pmetal.data.folder import DatasetFolder
from pmetal.data.latex import restore_latex_in
from pmetal.data.listing import Listing
from pmetal.data.readers.formats import SUFFIXES, read_file, suffix_of
from pmetal.data.rows import BadRow, ColumnFlags, Row, checked
from pmetal.data.splits import SPLIT, Split, select_by_column
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT = ("test", "validation")

# A row's origin, the row, and a function that finds an image from the path written in the row.
Entry = tuple[str, Row | BadRow, Callable[[str], Path]]


@dataclass(frozen=True)
class RowSource:
    """An opened dataset, whose rows are read as `entries` is consumed."""

    name: str
    entries: Iterator[Entry]
    split: str | None = None  # the one that was read; None if the source has no splits
    is_sliced: bool = False


def open_source(
    settings: DataSettings,
    held_out: str | list[Row] | None = None,
    default_splits: tuple[str, ...] = ("train",),
    ignore_slice: bool = False,
) -> RowSource:
    """Opens `settings.dataset`, or `held_out` in its place.

    If no split is named, the first of `default_splits` that the source has is read. For
    `held_out`, that is the test split or else the validation split.
    """
    source = settings.dataset if held_out is None else held_out
    if source is None or source == "":
        raise InputError("No dataset was given. Name a file, a folder or a Hub id with --dataset.")
    split_text = settings.split if held_out is None else ""
    if isinstance(source, str) and not _path(source).exists():
        for colon in re.finditer(":", source):
            if SPLIT.fullmatch(source[colon.end() :]):
                source, split_text = source[: colon.start()], source[colon.end() :]
                break
    split = Split.parse(split_text, default_splits if held_out is None else _HELD_OUT)
    if isinstance(source, str):
        opened = _open_named(source, settings, split.names, is_held_out=held_out is not None)
    else:
        locate = Path.cwd().joinpath  # the caller's own rows may name an image anywhere
        rows = ((f"row {n}", checked(row), locate) for n, row in enumerate(source, 1))
        opened = RowSource(f"{len(source)} rows given in Python", rows)

    name, entries, found = opened.name, opened.entries, opened.split
    if found in (None, "train"):  # in a held-out file, such a column only says where a row is from
        labelled, entries = select_by_column(entries, name, (found,) if found else split.names)
        found = labelled or found
    chooses = split.names not in (("train",), default_splits) or settings.dataset_config
    if found is None and chooses and held_out is None and isinstance(source, str):
        log.warning(
            "%s is one file, with no splits or configurations to choose from.%s",
            *(source, " The slice applies to it." if split.start or split.stop else ""),
        )
    entries = entries if ignore_slice else split.keep(entries)
    return RowSource(name, _with_latex_restored(entries), found, bool(split.start or split.stop))


def _open_named(
    source: str, settings: DataSettings, names: tuple[str, ...], is_held_out: bool
) -> RowSource:
    flags = ColumnFlags(settings.prompt_column, settings.response_column)
    read = partial(read_file, flags=flags, encoding=settings.encoding)

    def open_split(
        listing: Listing, fetch: Callable[[str], Path], locate: Callable[[str, str], Path]
    ) -> RowSource:
        def columns(file: str) -> set[str]:
            rows = (row for _, row in read(fetch(file), file) if isinstance(row, dict))
            return set(map(plain_name, next(rows, ())))

        def are_alike(first: str, second: str) -> bool:
            if not path.is_dir():  # on the Hub the names decide, as in the `datasets` library
                return False
            fewer, more = sorted([columns(first), columns(second)], key=len)
            return bool(fewer) and fewer <= more

        config = settings.dataset_config
        # --dataset-config is for the training set. A held-out source uses it only if it has it.
        if config and is_held_out and not listing.has_config(config):
            config = None
        split, files = listing.shards(config, names, are_alike)
        entries = (
            (origin, row, partial(locate, file))
            for file in files
            for origin, row in read(fetch(file), file)
        )
        return RowSource(source, entries, split)

    path = _path(source)
    if path.is_dir():
        folder = DatasetFolder(path)
        return open_split(folder.listing(source), folder.fetch, folder.locate_image)
    if path.exists():
        locate = partial(DatasetFolder(path.parent).locate_image, path.name)
        return RowSource(source, ((origin, row, locate) for origin, row in read(path, path.name)))
    if _HUB_ID.fullmatch(source) and suffix_of(source) not in SUFFIXES:
        from pmetal.data.hub import HubDataset

        hub = HubDataset(source)
        return open_split(hub.listing, hub.fetch, hub.locate_image)
    raise InputError(f"There is no file or folder {source}. {_advice(path)}")


def _with_latex_restored(entries: Iterable[Entry]) -> Iterator[Entry]:
    count, first = 0, ""
    for origin, row, locate in entries:
        restored = restore_latex_in(row)
        if restored is not row:
            count, first = count + 1, first or origin
        yield origin, restored, locate
    if count:
        log.warning(
            "Rows whose LaTeX was repaired: %d. A command such as \\frac had been saved with one "
            "backslash, and read as a control character. The first is %s.",
            *(count, first),
        )


def _path(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's raises for an unknown user)
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"Cannot read {source:.200}: {error.strerror}. Check the path.") from None
    return path


def _advice(path: Path) -> str:
    for folder in (path.parent, Path("datasets")):
        names = [file.name for file in folder.glob("*")]
        if near := difflib.get_close_matches(path.name, names, n=1, cutoff=0.8):
            return f"Did you mean {folder / near[0]}?"
    return "Check the path; a dataset on the Hub is written owner/name."
