"""Shows the package's notices and warnings on stderr."""

import contextlib
import logging
import sys
from collections.abc import Iterator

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
    """Messages quote users' files, so control characters are shown and not obeyed."""
    print(inert(text), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            say(label + record.getMessage())
        except OSError:  # the terminal has gone, and the run still has to save
            self.handleError(record)
