"""Parses a split such as `train[:16]`, and selects its rows by slice and by a `split` column."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any, TypeVar

from pmetal.data.columns import plain_name
from pmetal.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")
E = TypeVar("E", bound=tuple[Any, ...])  # an origin, a row, and anything else

SPLIT = re.compile(r"([\w.-]*)(?:\[\s*(-?\d{1,18}%?)?\s*:\s*(-?\d{1,18}%?)?\s*\])?")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("validation", "valid", "val", "dev"),
}
STANDARD_NAMES = {word: split for split, words in SPLIT_WORDS.items() for word in words}
_LABELS = STANDARD_NAMES | {"holdout": "test", "heldout": "test"}
_SPLIT_COLUMNS = ("split", "datasplit", "datasetsplit", "partition", "set")


@dataclass(frozen=True)
class Split:
    """The split that was asked for, with the bounds of its slice."""

    names: tuple[str, ...]  # the first of these that the source has is read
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
        """Applies the slice, lazily where it can, so that later shards are not downloaded."""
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


def missing_split(source: str, names: Iterable[str], found: Iterable[str]) -> InputError:
    """Returns the error for a source that has none of the splits in `names`."""
    found = list(found)
    example = found[0] if found else "NAME"
    return InputError(
        f"{source} has no split {' or '.join(map(repr, names))}; it has {found}. To read one of "
        f"those, name it: --split {example}, or for --eval-dataset, {source}:{example}."
    )


def select_by_column(
    entries: Iterable[E], source: str, names: tuple[str, ...]
) -> tuple[str | None, Iterator[E]]:
    """Keeps the rows whose `split` column has the first of `names` that occurs.

    Returns that split and its entries. The split is None if the column was not needed. A row that
    names no split is a training row, and a file whose rows are all held out is read whole.
    """
    entries, seen = iter(entries), []
    wanted = [_LABELS.get(plain_name(name), plain_name(name)) for name in names]
    labels: dict[str | None, None] = {}
    for entry in entries:
        seen.append(entry)
        if isinstance(entry[1], dict):
            labels[label := _label(entry[1], wanted)] = None
            if (label or "train") == wanted[0]:
                return label, _only(chain(seen, entries), source, wanted[0])
    if not any(labels):
        return None, iter(seen)
    found = list(dict.fromkeys(label or "train" for label in labels))
    if split := next((name for name in wanted if name in found), None):
        return split, _only(seen, source, split)
    if wanted == ["train"] and len(found) == 1:
        return found[0], iter(seen)
    raise missing_split(source, names, found)


def _only(entries: Iterable[E], source: str, split: str) -> Iterator[E]:
    others: Counter[str] = Counter()
    wanted = [split]
    try:
        for entry in entries:
            label = (_label(entry[1], wanted) or "train") if isinstance(entry[1], dict) else split
            if label == split:
                yield entry
            else:
                others[label] += 1
    finally:  # a slice closes this generator early
        if others:
            log.warning(
                "%s has a column of splits. Reading its %s rows, and leaving out: %s.",
                *(source, split, ", ".join(f"{count} {name}" for name, count in others.items())),
            )


def _label(row: dict[str, Any], wanted: list[str]) -> str | None:
    """Returns the split that a row names, if it is a standard one or one that was asked for."""
    for column in _split_columns(tuple(row)):
        if isinstance(row[column], str):
            label = plain_name(row[column])
            if label in _LABELS or label in wanted:
                return _LABELS.get(label, label)
    return None


@lru_cache(maxsize=256)
def _split_columns(columns: tuple[str, ...]) -> list[str]:
    return [column for column in columns if plain_name(column) in _SPLIT_COLUMNS]
