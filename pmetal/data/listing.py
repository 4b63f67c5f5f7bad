"""Decides which files of a folder or a Hub repository make up a split."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from pmetal.data.readers.formats import SUFFIXES, suffix_of
from pmetal.data.splits import SPLIT_WORDS, STANDARD_NAMES, missing_split
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_METADATA = re.compile(
    r"(dataset_(infos?|dict)|state|config|meta(data)?|info|stat(istic)?s|schema|manifest"
    r"|croissant|dataset-metadata|datapackage)\.json"
)
# Versions (v2), sizes (10k), dates and the shard count tell two sets of files apart.
_SHARD_NUMBER = re.compile(
    r"(?P<kept>(?<![a-z])(?:v|ver|version|rev|of)[-_.]?\d+|\d+k\b|20\d\d-?[01]\d-?[0-3]\d(?!\w))"
    r"|[0-9a-f]{16}|\d+"
)
_SET_ASIDE = ("old", "backup", "bak", "copy", "orig", "holdout", "heldout", "held_out", "held-out")


@dataclass(frozen=True)
class Listing:
    """The files of a folder or a repository, and the `configs` of its dataset card."""

    name: str
    files: Sequence[str]
    configs: Sequence[Mapping[str, Any]]

    def has_config(self, config: str) -> bool:
        if self.configs:
            return any(entry.get("config_name") == config for entry in self.configs)
        return any(config in PurePosixPath(file).parts[:-1] for file in self.files)

    def shards(
        self, config: str | None, names: tuple[str, ...], are_alike: Callable[[str, str], bool]
    ) -> tuple[str, list[str]]:
        """Returns the first split in `names` that exists, and its files in order.

        The dataset card decides if there is one, and otherwise the files' names do. A name may
        also be that of one file, such as `train.jsonl`. `are_alike` tells whether two files seem to
        be parts of one table.
        """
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
        for name in names:
            split = name if name in splits else STANDARD_NAMES.get(name, name)
            if declared and split in splits:
                if not splits[split]:
                    raise InputError(
                        f"The dataset card of {self.name} gives the split {split!r} no file inside "
                        f"the dataset. Correct its data_files: {declared!r:.300}."
                    )
                return split, splits[split]
            found = splits.get(split) or [f for f in files if PurePosixPath(f).name == name]
            if not found and not declared and name not in STANDARD_NAMES:
                found = [file for file in files if _mentions(file, [name])]
            if found:
                found = self._without_others(split, found, are_alike)
                return split, self._unambiguous(split, found)
        raise missing_split(self.name, names, splits)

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

    def _without_others(
        self, split: str, files: list[str], are_alike: Callable[[str, str], bool]
    ) -> list[str]:
        """Leaves out other tables that lie beside the files which are named for the split."""
        named = [file for file in files if _mentions(file, SPLIT_WORDS.get(split, ()))]
        others = [file for file in files if file not in named]
        if not named or not others or any(are_alike(named[0], file) for file in others):
            return files
        log.warning(
            "%s: leaving out %.300r, which is not named for the split %r. To read such a file, "
            "name it with --split.",
            *(self.name, others, split),
        )
        return named

    def _unambiguous(self, split: str, files: list[str]) -> list[str]:
        """Refuses files that are not the shards of one set, and reads each in only one format."""
        if len(set(map(_series, files))) > 1:
            likeliest = min(
                files, key=lambda f: (_mentions(f, _SET_ASIDE), not _mentions(f, [split]), len(f))
            )
            raise InputError(
                f"{self.name} has files that may or may not belong to the split {split!r}: "
                f"{files!r:.1000}. Name one of them, as in --split {PurePosixPath(likeliest).name},"
                " or its folder with --dataset-config. To read several, move them into a folder "
                f"named {split}/, and move the others out of the dataset."
            )
        by_stem: dict[str, list[str]] = {}
        for file in files:
            by_stem.setdefault(_stem(file), []).append(file)
        chosen = [
            min(copies, key=lambda file: (SUFFIXES.index(suffix_of(file)), len(file)))
            for copies in by_stem.values()
        ]
        if len(chosen) < len(files):
            log.warning("%s has files in several formats; reading %.300r.", self.name, chosen)
        return chosen


def _holds_rows(file: str) -> bool:
    parts = PurePosixPath(file).parts
    hidden = any(part.startswith((".", "__", "~$", "/")) for part in parts)
    return suffix_of(file) in SUFFIXES and not hidden and not _METADATA.fullmatch(parts[-1])


def _stem(file: str) -> str:
    return re.sub(r"\.\w+(\.gz)?$", "", file, flags=re.IGNORECASE)


def _series(file: str) -> str:
    """Returns what the shards of one set have in common: a split's folder, or a numbered name."""
    parts = PurePosixPath(_stem(file).lower()).parts
    for depth, folder in enumerate(parts[:-1], 1):
        if folder in STANDARD_NAMES and not _mentions("/".join(parts[depth:]), _SET_ASIDE):
            return "/".join(parts[:depth]) + "/"
    return _SHARD_NUMBER.sub(lambda match: match["kept"] or "#", "/".join(parts))


def _natural_order(file: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), file)


def _mentions(file: str, words: Iterable[str]) -> bool:
    return any(
        re.search(rf"(?<![a-z]){re.escape(w.lower())}(?![a-z])", file.lower()) for w in words
    )


def _splits_by_name(files: list[str]) -> dict[str, list[str]]:
    """Groups files by the innermost name in their path that mentions a split, or else as train."""
    splits: dict[str, list[str]] = {}
    for file in files:
        parts = reversed(PurePosixPath(file).parts)
        named = (s for part in parts for s, words in SPLIT_WORDS.items() if _mentions(part, words))
        splits.setdefault(next(named, "train"), []).append(file)
    return splits


def _declared_splits(declared: Any, files: list[str]) -> dict[str, list[str]]:
    """Applies a card's `data_files`: a pattern, a list of patterns, or a list of {split, path}."""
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
