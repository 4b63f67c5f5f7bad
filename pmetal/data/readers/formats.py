"""Detects a file's format from its content, and reads its rows with the matching reader."""

import re
from pathlib import Path
from typing import Any

from pmetal.data.readers import json_rows
from pmetal.data.readers.table_rows import read_table
from pmetal.data.readers.text import bounded_lines, open_text
from pmetal.data.rows import (
    MAX_ROW_BYTES,
    MAX_UNPACKED_BYTES,
    MIB,
    TOO_LARGE,
    BadRow,
    ColumnFlags,
    Rows,
    checked,
)
from pmetal.errors import InputError

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")  # in order of preference

_BINARY = re.compile(r"[\x01-\x07\x0e-\x19]")
_SPREAD_OVER_LINES = re.compile(r"\[\s*[{\]]|\{[ \t]*\n")
_NEXT_LINE_IS_A_ROW = re.compile(r".*\}[ \t,]*\n\s*\{|.*\n+\{")


def suffix_of(name: str) -> str:
    """Returns the suffix in lower case, ignoring a final `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, name: str, flags: ColumnFlags, encoding: str) -> Rows:
    """Yields the rows of one file. Messages call the file `name`."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{name} is a pipe or a device. Save its rows to a file first.")
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            yield from _read_parquet(path, name)
        else:
            yield from _read_text(path, name, flags, encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check it.") from None


def _read_text(path: Path, name: str, flags: ColumnFlags, encoding: str) -> Rows:
    suffix = suffix_of(name)
    with open_text(path, name, encoding) as file:
        head = json_rows.without_extras(file.read(MIB).lstrip("\ufeff")).lstrip()
        file.seek(0)
        if "\0" in head[:2]:  # as in UTF-16 with no byte-order mark, which is valid UTF-8
            raise InputError(f"{name} line 1 has NULs. Save it as UTF-8, or give its --encoding.")
        if _SPREAD_OVER_LINES.match(head) or (
            suffix == ".json"
            and head.startswith(("{", "["))
            and not _NEXT_LINE_IS_A_ROW.match(head)
        ):
            yield from json_rows.read_document(file.read(), name)
        elif head.startswith("{") or suffix in (".jsonl", ".ndjson", ".json"):
            yield from json_rows.read_lines(bounded_lines(file, name), name)
        elif suffix == ".parquet" or _BINARY.search(head[:1000]):
            raise InputError(f"{name} is not JSONL, JSON, CSV, TSV or Parquet. Convert it to one.")
        else:
            yield from read_table(bounded_lines(file, name), name, flags)


def _read_parquet(path: Path, name: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    too_large = InputError(
        f"{name} unpacks to more than the limit of {MAX_UNPACKED_BYTES // MIB} MiB. "
        "Split it into shards."
    )
    number = unpacked = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_UNPACKED_BYTES:
                raise too_large
            # Batches are small because a large value that is stored once may repeat in every row.
            for batch in file.iter_batches(batch_size=64):
                size = batch.nbytes
                if (unpacked := unpacked + size) > MAX_UNPACKED_BYTES:
                    raise too_large
                for index, row in enumerate(_widen_floats(batch).to_pylist()):
                    number += 1
                    fits = size <= MAX_ROW_BYTES or batch.slice(index, 1).nbytes <= MAX_ROW_BYTES
                    yield f"{name} row {number}", checked(row if fits else BadRow(TOO_LARGE))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({error}). Copy it again.") from None


def _widen_floats(batch: Any) -> Any:
    """Converts float32 columns through text, so that 0.1 does not become 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if field.type == "float32":
            batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
    return batch
