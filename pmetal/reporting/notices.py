"""Prints pmetal's log messages and warnings on stderr."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from pmetal.masking import mask_secrets
from pmetal.reporting.stream import SafeStream
from pmetal.reporting.text import inert


@contextlib.contextmanager
def shown_notices() -> Iterator[None]:
    logger, handler = logging.getLogger("pmetal"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def say(text: str) -> None:
    """Prints a message on stderr, with secrets masked and control characters escaped."""
    print(inert(mask_secrets(text)), file=SafeStream(sys.stderr), flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage())
