"""Opens and decodes a text file, which may be gzipped."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import webencodings

from pmetal.data.rows import (
    MAX_GZIP_RATIO,
    MAX_ROW_BYTES,
    MAX_UNPACKED_BYTES,
    MIB,
    SMALL_GZIP_BYTES,
    TOO_LARGE,
)
from pmetal.errors import InputError

_EXAMPLES = "Examples are windows-1252, windows-1250, macintosh, shift_jis and utf-16le."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` downloads",
}


@contextlib.contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[TextIO]:
    """Opens a file in the encoding of its byte-order mark, or else in `encoding`."""
    if not webencodings.lookup(encoding):
        raise InputError(f"--encoding {encoding} is unknown. {_EXAMPLES}")
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    if packed:
        _check_gzip(path, name)
    with gzip.open(path) if packed else path.open("rb") as file:
        head = file.read(32)
        for start, what in _OTHER_FORMATS.items():
            if head.startswith(start):
                raise InputError(f"{name} is {what}. Give JSONL, JSON, CSV, TSV or Parquet.")
        codec = webencodings.decode(head, encoding)[1].codec_info
        file.seek(0)
        text = io.TextIOWrapper(file, codec.name)
        try:
            yield text
        except UnicodeDecodeError as error:  # its position is within the last block that was read
            end = file.tell() - len(error.object) + error.start
            file.seek(0)
            before = codec.decode(file.read(end), "replace")[0].replace("\r\n", "\n")
            line = before.count("\n") + before.count("\r") + 1
            raise InputError(
                f"{name} line {line} is not valid {codec.name}. Save the file as UTF-8, or name "
                f"its encoding with --encoding. {_EXAMPLES}"
            ) from None


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yields the file's lines, and refuses one that is over the size limit for a row."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{name} line {number}: {TOO_LARGE}. Shorten or remove it.")
        # Concatenated files have byte-order marks inside, and DOS files end with Ctrl-Z.
        yield line.lstrip("\ufeff\x1a")


def _check_gzip(path: Path, name: str) -> None:
    """Refuses a damaged or oversized gzip file. Doing so before parsing is much faster."""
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
