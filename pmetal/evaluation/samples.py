"""Writes the file of `pmetal eval --output`: a line for each sample, as in completions.jsonl."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from pmetal.errors import InputError
from pmetal.records import ScoredGroup
from pmetal.reporting.logs import JsonlLog, completion_lines

SaveSamples = Callable[[str, ScoredGroup], None]  # takes the base's or adapter's name, and a group

_START = b'{"side": '


@contextlib.contextmanager
def saving_samples(path: Path | None) -> Iterator[SaveSamples]:
    """Yields a writer. It may replace only an earlier evaluation's file, at the first sample."""
    logs: list[JsonlLog] = []
    if path:
        _check(path)

    def save(side: str, scored: ScoredGroup) -> None:
        if path and not logs:
            path.write_bytes(b"")
            logs.append(stack.enter_context(contextlib.closing(JsonlLog(path))))
        head = {"side": side, "origin": scored.group.problem.origin}
        for log in logs:
            lines = completion_lines(0, [scored], ())
            log.write(head | {k: x for k, x in line.items() if k != "step"} for line in lines)

    with contextlib.ExitStack() as stack:
        yield save


def _check(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            start = file.read(len(_START))
    except OSError as error:
        raise InputError(
            f"--output {path}: {error.strerror or error}. Name another file."
        ) from None
    if start not in (b"", _START):
        raise InputError(f"--output {path} holds something other than samples. Name a new file.")
