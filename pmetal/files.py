"""Writes files atomically, so that a crash or a full disk never leaves half of one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pmetal.errors import RunError


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Afterwards `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write during a run into a message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {path}: {error.strerror or error}. Make room or fix the permissions, "
            "then go on with --resume."
        ) from None


def write_atomically(path: Path, content: bytes | str) -> None:
    with open_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def cache_folder() -> Path:
    """Where pmetal keeps results that are slow to compute and safe to lose."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pmetal"
