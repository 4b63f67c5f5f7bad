"""Which files make up a split, in a folder or on the Hub, and which of its rows a slice keeps."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pmetal.data.readers.formats import SUFFIXES, suffix_of
from pmetal.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")

SPLIT = re.compile(r"([\w.-]*)(?:\[\s*(-?\d{1,18}%?)?\s*:\s*(-?\d{1,18}%?)?\s*\])?")
_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("validation", "valid", "val", "dev"),
}
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class Split:
    names: tuple[str, ...]  # the first that the source has is taken
    start: str | None = None
    stop: str | None = None

    @classmethod
    def parse(cls, text: str, default: tuple[str, ...]) -> "Split":
        if not (match := SPLIT.fullmatch(text.strip())):
            raise InputError(
                f"Cannot read the split {text!r}. Write train, train[:16], train[100:200] "
                "or train[:10%]."
            )
        return cls((match[1],) if match[1] else default, match[2], match[3])

    def keep(self, rows: Iterable[T]) -> Iterator[T]:
        """Reads no further than it must, so later shards are never fetched."""
        bounds = (self.start, self.stop)
        if all(bound is None or bound.isdigit() for bound in bounds):
            return islice(rows, *(int(bound) if bound else None for bound in bounds))
        every = list(rows)
        start, stop = (_position(bound, len(every)) for bound in bounds)
        return iter(every[start:stop])


def _position(bound: str | None, count: int) -> int | None:
    if bound is None or not bound.endswith("%"):
        return int(bound) if bound else None
    percent = int(bound[:-1])
    return round((percent if percent >= 0 else max(0, 100 + percent)) * count / 100)


@dataclass(frozen=True)
class Listing:
    """A folder's or a repository's files, and the `configs` of its dataset card."""

    name: str
    files: Sequence[str]
    configs: Sequence[Mapping[str, Any]]

    def has_config(self, config: str) -> bool:
        if self.configs:
            return any(entry.get("config_name") == config for entry in self.configs)
        return any(config in PurePosixPath(file).parts[:-1] for file in self.files)

    def shards(self, config: str | None, names: tuple[str, ...]) -> list[str]:
        files = sorted(filter(_holds_rows, self.files), key=_natural_order)
        if not files:
            raise InputError(
                f"{self.name} has no JSONL, JSON, CSV, TSV or Parquet file. Loading scripts and "
                "Arrow files are not read: export the rows to one of those formats."
            )
        declared = self._config(config).get("data_files")
        if config and not declared:
            files = [file for file in files if config in PurePosixPath(file).parts[:-1]] or files
        splits = _declared_splits(declared, files) if declared else _splits_by_name(files)
        if names == ("train",) and len(splits) == 1 and "train" not in splits:
            names = tuple(splits)
            log.warning("%s has no train split; reading its only one, %r.", self.name, *names)
        for name in names:
            standard = next((split for split, words in _WORDS.items() if name in words), None)
            found = splits.get(name) or splits.get(standard or name)
            if not found and not declared and not standard:
                found = [file for file in files if _mentions(file, [name])]
            if found and name == "train" != names[0]:
                log.warning("%s has no held-out split; reading its training rows.", self.name)
            if found:
                return found if declared else self._of_one_format(found)
        raise InputError(
            f"{self.name} has no split {' or '.join(map(repr, names))}; it has {list(splits)}. "
            "Choose one with --split, or for held-out rows with SOURCE:SPLIT."
        )

    def _config(self, config: str | None) -> Mapping[str, Any]:
        by_name = {entry.get("config_name", "default"): entry for entry in self.configs}
        if config:
            if not self.has_config(config):
                known = f"it has {list(by_name)!r:.500}" if by_name else "it declares none"
                raise InputError(
                    f"{self.name} has no configuration {config!r}; {known}. Check --dataset-config."
                )
            return by_name.get(config, {})
        marked = [entry for entry in self.configs if entry.get("default")]
        usual = [by_name[name] for name in ("default", "main") if name in by_name]
        if len(self.configs) > 1 and not marked + usual:
            raise InputError(
                f"{self.name} has the configurations {list(by_name)!r:.500}. "
                "Choose one with --dataset-config."
            )
        return next(iter([*marked, *usual, *self.configs]), {})

    def _of_one_format(self, files: list[str]) -> list[str]:
        """train.csv beside train.parquet is the same rows twice."""
        best = min(map(suffix_of, files), key=SUFFIXES.index)
        chosen = [file for file in files if suffix_of(file) == best]
        chosen = [file for file in chosen if not (file.endswith(".gz") and file[:-3] in files)]
        if len({re.sub(r"-[0-9a-f]{16}|\d+", "", file) for file in files}) > 1:
            log.warning(
                "Several files of %s could be this split; reading %.300r. "
                "Name a file, or give --dataset-config, to choose.",
                *(self.name, chosen),
            )
        return chosen


def _holds_rows(file: str) -> bool:
    parts = PurePosixPath(file).parts
    hidden = any(part.startswith((".", "__", "~$")) for part in parts)
    return suffix_of(file) in SUFFIXES and not hidden and parts[-1] not in _NOT_ROWS


def _natural_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file)


def _mentions(file: str, words: Iterable[str]) -> bool:
    return any(
        re.search(rf"(?<![a-z]){re.escape(w.lower())}(?![a-z])", file.lower()) for w in words
    )


def _splits_by_name(files: list[str]) -> dict[str, list[str]]:
    """The innermost name that mentions a split decides. With no train file, the rest are train."""
    splits: dict[str, list[str]] = {}
    for file in files:
        parts = reversed(PurePosixPath(file).parts)
        named = (s for part in parts for s, words in _WORDS.items() if _mentions(part, words))
        splits.setdefault(next(named, ""), []).append(file)
    if rest := splits.pop("", None):
        splits.setdefault("train", rest)
    return splits


def _declared_splits(declared: Any, files: list[str]) -> dict[str, list[str]]:
    """`data_files` is a pattern, a list of them, or a list of {split, path}."""
    if isinstance(declared, dict):
        patterns = declared
    elif isinstance(declared, list) and all(isinstance(entry, dict) for entry in declared):
        patterns = {entry.get("split"): entry.get("path") for entry in declared}
    else:
        patterns = {"train": declared}
    return {
        str(split): [file for file in files if _matches(file, paths)]
        for split, paths in patterns.items()
    }


def _matches(file: str, patterns: Any) -> bool:
    for pattern in map(str, patterns if isinstance(patterns, list) else [patterns]):
        pattern = pattern.removeprefix("./")
        if "**" in pattern:
            if fnmatchcase(file, pattern) or fnmatchcase(file, pattern.replace("**/", "")):
                return True
        elif fnmatchcase(file, pattern) and file.count("/") == pattern.count("/"):
            return True
    return False
