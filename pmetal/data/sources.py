"""From what the user named (a file, a folder, a Hub id or a list) to its rows."""

import difflib
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pmetal.config.sections import DataSettings
from pmetal.data.conversation import Locate
from pmetal.data.readers.formats import SUFFIXES, read_file, suffix_of
from pmetal.data.rows import BadRow, ColumnFlags, Row, Rows, checked
from pmetal.data.splits import SPLIT, Listing, Split
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT = ("test", "validation")

Entry = tuple[str, Row | BadRow, Locate]  # with its origin, and the way to its images


@dataclass(frozen=True)
class RowSource:
    name: str
    entries: Iterator[Entry]
    split: str | None = None  # the one that was read; None if the source has no splits


def open_source(
    settings: DataSettings,
    held_out: str | list[Row] | None = None,
    default_splits: tuple[str, ...] = ("train",),
) -> RowSource:
    """With no split named, reads the first of `default_splits` that the source has."""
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
    if not isinstance(source, str):
        rows = ((f"row {number}", checked(row)) for number, row in enumerate(source, 1))
        return RowSource(f"{len(source)} rows given in Python", split.keep(_beside(rows, Path())))

    flags = ColumnFlags(settings.prompt_column, settings.response_column)
    read = partial(read_file, flags=flags, encoding=settings.encoding)
    path = _path(source)

    def shards(listing: Listing) -> list[str]:
        config = settings.dataset_config
        # The flag is for the training set; another source takes it only if it has that one too.
        if config and held_out is not None and not listing.has_config(config):
            config = None
        return listing.shards(config, split.names)

    entries: Iterable[Entry]
    if path.is_dir():
        entries = (
            entry
            for file in shards(_folder_listing(path, source))
            for entry in _beside(read(path / file, file), (path / file).parent)
        )
    elif path.exists():
        chooses = split.names not in (("train",), default_splits)
        if held_out is None and (chooses or settings.dataset_config):
            log.warning(
                "%s is one file, with no splits or configurations to choose from.%s",
                *(source, " The slice applies to it." if split.start or split.stop else ""),
            )
        entries = _beside(read(path, path.name), path.parent)
    elif _HUB_ID.fullmatch(source) and suffix_of(source) not in SUFFIXES:
        from pmetal.data.hub import HubDataset

        hub = HubDataset(source)
        files = set(hub.listing.files)

        def picture(shard: str, written: str) -> Path:
            file = posixpath.normpath(posixpath.join(posixpath.dirname(shard), written))
            if file not in files:
                raise BadRow(f"the image {written!r:.100} is not a file of {source}")
            return hub.fetch(file)

        entries = (
            (origin, row, partial(picture, file))
            for file in shards(hub.listing)
            for origin, row in read(hub.fetch(file), file)
        )
    else:
        raise InputError(f"There is no file or folder {source}. {_advice(path)}")
    return RowSource(source, split.keep(entries))


def _path(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's raises for an unknown user)
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"Cannot read {source:.200}: {error.strerror}. Check the path.") from None
    return path


def _beside(rows: Rows, folder: Path) -> Iterator[Entry]:
    locate = folder.absolute().joinpath
    return ((origin, row, locate) for origin, row in rows)


def _folder_listing(folder: Path, name: str) -> Listing:
    files = []
    for parent, children, names in os.walk(folder):
        children[:] = [child for child in children if not child.startswith(".")]
        inside = Path(parent).relative_to(folder)
        files += [(inside / file).as_posix() for file in names]
    return Listing(name, files, _card_configs(folder / "README.md"))


def _card_configs(readme: Path) -> list[dict[str, Any]]:
    """A folder cloned from the Hub declares its splits in its README."""
    if not readme.is_file() or not readme.read_bytes().startswith(b"---"):
        return []
    from huggingface_hub import metadata_load

    try:
        configs = (metadata_load(readme) or {}).get("configs")
    except Exception:  # its own, and those of its YAML library
        raise InputError(f"The header of {readme} is not valid YAML. Mend it.") from None
    return [c for c in configs if isinstance(c, dict)] if isinstance(configs, list) else []


def _advice(path: Path) -> str:
    for folder in (path.parent, Path("datasets")):
        names = [file.name for file in folder.glob("*")]
        if near := difflib.get_close_matches(path.name, names, n=1, cutoff=0.8):
            return f"Did you mean {folder / near[0]}?"
    return "Check the path; a dataset on the Hub is written owner/name."
