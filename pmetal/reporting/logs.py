"""Writes a run's logs as strict JSONL, and truncates them to the checkpoint on a resume."""

import itertools
import json
import logging
import math
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pmetal.config.sections import WatchSettings
from pmetal.errors import InputError
from pmetal.files import writing
from pmetal.masking import mask_secrets
from pmetal.objective.batch import Advantage
from pmetal.records import ScoredGroup

METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
Line = dict[str, Any]

log = logging.getLogger(__name__)


class JsonlLog:
    """Appends lines to a file. Writes are unbuffered, so a killed run loses none of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def write(self, lines: Iterable[Line]) -> None:
        rest = memoryview(b"".join(_encode(line) for line in lines))
        with writing(self.path):
            while rest:
                rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        if self.path.is_file():  # a pipe cannot be synchronised
            with writing(self.path):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def check_metrics_path(settings: WatchSettings) -> None:
    """Refuses a `--log-metrics PATH` that holds anything but metrics."""
    path = settings.log_metrics
    if not isinstance(path, Path):
        return
    try:
        if path.is_dir():
            raise InputError(f"--log-metrics {path} is a folder. Name a file in it.")
        if (first := _first_line(path)) and not first.startswith(b'{"event"'):
            raise InputError(f"--log-metrics {path} holds something else. Name a new file.")
        nearest = next(p for p in (path, *path.absolute().parents) if p.exists())
    except OSError as error:
        raise InputError(f"--log-metrics {path}: {error.strerror}. Name another file.") from None
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise InputError(f"--log-metrics {path} cannot be written. Name another file.")


def prepare_logs(folder: Path, settings: WatchSettings, step: int) -> list[Path]:
    """Truncates the logs after `step`, and returns the files to write metrics to.

    The run's folder always has a metrics file, so that the folder is complete if it is moved.
    `--log-metrics PATH` receives a copy.
    """
    own, copy = folder / METRICS, settings.log_metrics
    check_metrics_path(settings)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        identity = _first_line(own) if step else None  # its timestamp tells runs apart
        _truncate(own, step)
        _truncate(folder / COMPLETIONS, step)
        own.touch()
    if not isinstance(copy, Path) or (copy.exists() and copy.samefile(own)):
        return [own]
    if copy.resolve() == (folder / COMPLETIONS).resolve():
        raise InputError(f"--log-metrics {copy} is where completions go. Name another file.")
    with writing(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _first_line(copy) not in (b"", identity):
            _set_aside(copy)
        if copy.is_file() or not copy.exists():
            shutil.copyfile(own, copy)
    return [own, copy]


def completion_lines(
    step: int, groups: Sequence[ScoredGroup], advantages: Sequence[Sequence[Advantage | None]]
) -> Iterator[Line]:
    for index, scored in enumerate(groups):
        group = scored.group
        for sample, completion in enumerate(group.completions):
            score = scored.scores[sample]
            yield {
                "step": step,
                "group": group.draw.number,
                "sample": sample,
                "prompt": group.prompt.text,
                "completion": completion.text,
                "gold": group.problem.gold,
                "extracted": score.extracted,
                "reward": score.total,
                "rewards": score.terms,
                "advantage": advantages[index][sample] if len(advantages) else None,
                "truncated": completion.truncated,
                "length": completion.length,
                "failures": score.failures,
                "extra": score.extra,
                **({"transcript": completion.transcript} if completion.transcript else {}),
            }


def plain(value: Any) -> Any:
    """Converts `value` to JSON's types, with secrets masked and None for NaN and infinities."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else mask_secrets(str(value))


def parse(raw: bytes) -> Line | None:
    """Parses one line of a log. Returns None if the line is incomplete or damaged."""
    try:
        line = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) else None


def _encode(line: Line) -> bytes:
    text = json.dumps(plain(line), ensure_ascii=False, allow_nan=False)
    for separator in "\x85\u2028\u2029":  # legal in JSON, but `str.splitlines` breaks at them
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes its escape


def _truncate(path: Path, step: int) -> None:
    """Drops everything after the last whole line of `step`. Logs are large, so it reads back."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1 if step else 0
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                line = parse(text[start:end]) or {}
                at = line.get("step") if line.get("event") not in ("start", "end") else None
                if isinstance(at, int | float) and at <= step:
                    break
                end = start
        file.truncate(end)


def _first_line(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.readline(1 << 16)


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    path.rename(aside)
    log.warning(f"{path} held another run's metrics. They were moved to {aside}.")
