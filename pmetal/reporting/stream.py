"""A wrapper for stderr that keeps working after its terminal or pipe has closed."""

import os
from contextlib import suppress
from typing import Any, TextIO


class SafeStream:
    """A text stream that drops its output, instead of raising, when it cannot be written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        self._call("write", text)
        return len(text)

    def flush(self) -> None:
        self._call("flush")

    def isatty(self) -> bool:
        return bool(self._call("isatty"))

    def _call(self, method: str, *arguments: str) -> Any:
        if self._stream is None:
            return None
        try:
            return getattr(self._stream, method)(*arguments)
        except (ValueError, BlockingIOError):  # closed by the program, or full for the moment
            return None
        except OSError:
            # Point the descriptor at /dev/null. Other code writes to it too, and Python exits with
            # status 120 if its own final flush fails.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())
            return None
