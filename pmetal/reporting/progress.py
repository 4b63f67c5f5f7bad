"""Shows progress on stderr: a bar in a terminal, and a line for every 10% elsewhere."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pmetal.reporting.text import duration

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def counting(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of items that have just finished."""
    console = Console(stderr=True, force_jupyter=False)
    if console.is_interactive:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # Each refresh takes the GIL from the decoding loop.
        with Progress(*columns, unit, console=console, refresh_per_second=1) as bar:
            task = bar.add_task(label, total=total)
            yield lambda finished: bar.advance(task, finished)
        return

    began, done = time.monotonic(), 0

    def count(finished: int) -> None:
        nonlocal done
        before, done = done, done + finished
        if finished and 10 * done // total > 10 * before // total:
            elapsed = duration(time.monotonic() - began)
            logger.info("%s: %d/%d %s in %s", label, done, total, unit, elapsed)

    logger.info("%s: starting on %d %s", label, total, unit)
    yield count
