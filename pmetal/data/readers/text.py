"""A file's bytes as text, whatever saved it: gzip, byte-order marks, encodings and line ends."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pmetal.data.rows import (
    MAX_GZIP_RATIO,
    MAX_ROW_BYTES,
    MAX_UNPACKED_BYTES,
    MIB,
    SMALL_GZIP_BYTES,
    TOO_LARGE,
)
from pmetal.errors import InputError

log = logging.getLogger(__name__)

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"\xfd7zXZ": "packed with xz",
    b"BZh9": "packed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` would fill",
}
# Long runs are another script's words, and these single bytes are Mac Roman's accents and quotes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d-\x90\x9d]|[a-z][\x8a\x9f\xd5]")


def open_text(path: Path, name: str) -> TextIO:
    """Line ends become \\n. Bytes that are not UTF-8 become surrogates, and spoil one row."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    if packed:
        _check_gzip(path, name)
    with gzip.open(path) if packed else path.open("rb") as file:
        encoding = _encoding(file.read(MIB), name)
    stream = gzip.open(path) if packed else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{name} line {number}: {TOO_LARGE}. Shorten or remove it.")
        # Files that were joined have marks inside, and DOS programs end theirs with Ctrl-Z.
        yield line.lstrip("\ufeff\x1a")


def _check_gzip(path: Path, name: str) -> None:
    """Unpacks once and keeps nothing, which is far quicker than finding out while parsing."""
    limit = min(MAX_UNPACKED_BYTES, max(SMALL_GZIP_BYTES, MAX_GZIP_RATIO * path.stat().st_size))
    try:
        with gzip.open(path) as file:
            while file.read(MIB):
                if file.tell() > limit:
                    raise InputError(
                        f"{name} unpacks to more than {limit // MIB} MiB, the limit for a gzip "
                        "file of its size. If you trust it, unpack it first."
                    )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


def _encoding(head: bytes, name: str) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for start, what in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise InputError(f"{name} is {what}. Give JSONL, JSON, CSV, TSV or Parquet.")
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > min(len(head), 200) / 8:  # ASCII in UTF-16: every other byte is 0
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError as error:
        if not head.decode("utf-8", "ignore").isascii():
            return "utf-8"  # with a few damaged bytes
        line = head.count(b"\n", 0, error.start) + 1
        if _NOT_WESTERN.search(head):
            raise InputError(
                f"{name} line {line} is not UTF-8, and its encoding cannot be told. "
                "Save the file as UTF-8."
            ) from None
        sample = head[max(0, error.start - 15) : error.start + 15].decode("cp1252")
        log.warning(
            "%s is not UTF-8, so it is read as Windows-1252: line %d has %r. "
            "If that looks wrong, save the file as UTF-8.",
            *(name, line, sample),
        )
        return "cp1252"
    return "utf-8"
