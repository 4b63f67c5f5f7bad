"""Reads a step's groups from completions.jsonl, by bisection, since the file can be gigabytes."""

import json
import os
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from itertools import groupby
from typing import Any, BinaryIO

from pmetal.errors import InputError
from pmetal.masking import mask_secrets
from pmetal.reporting.history import RunHistory
from pmetal.reporting.logs import Line, parse


@dataclass(frozen=True)
class LoggedCompletion:
    text: str
    reward: float | None
    advantage: float | None
    terms: dict[str, float | None]
    extracted: str | None
    truncated: bool
    length: float | None
    failures: dict[str, str]
    extra: dict[str, str]
    transcript: str | None  # a whole episode

    def reasons(self, gold: str | None) -> list[str]:
        """Returns sentences that explain the completion's reward."""
        reasons = []
        if (accuracy := self.terms.get("accuracy")) is not None:
            if self.extracted is None:
                reasons.append("No answer was found.")
            elif accuracy > 0:
                reasons.append(f"Answered {self.extracted}, which is right.")
            else:
                reasons.append(f"Answered {self.extracted}, but the gold answer is {gold}.")
        if self.truncated:
            reasons.append("Cut off at the token limit.")
        reasons += [f"{name} failed: {cause}" for name, cause in self.failures.items()]
        if self.reward is None:
            reasons.append("With no reward, it was left out of the update.")
        return reasons


@dataclass(frozen=True)
class SampledGroup:
    step: int
    prompt: str
    gold: str | None
    samples: list[LoggedCompletion]

    @property
    def has_spread(self) -> bool:
        return len({sample.reward for sample in self.samples} - {None}) > 1


def groups_at(
    run: RunHistory,
    step: int,
    max_characters: int = sys.maxsize,
    redact: Callable[[str], str] = str,
) -> list[SampledGroup]:
    """Returns the groups that were logged at `step`.

    A text longer than `max_characters` loses its middle, since the question and the answer are at
    its ends. `redact` rewrites rewards' failures and extra columns.
    """
    with _opened(run) as file:
        size = file.seek(0, os.SEEK_END)

        def step_after(offset: int) -> int:
            return next((line["step"] for line in _lines_from(file, offset)), step)

        lines = []
        for line in _lines_from(file, bisect_left(range(size), step, key=step_after)):
            if line["step"] != step:
                break
            lines.append(line)
    groups = [list(g) for _, g in groupby(lines, lambda x: (x.get("group"), x.get("prompt")))]
    return [
        SampledGroup(
            step,
            _clipped(group[0].get("prompt"), max_characters) or "",
            _clipped(group[0].get("gold")),
            [_sample(line, max_characters, redact) for line in group],
        )
        for group in groups
    ]


@contextmanager
def _opened(run: RunHistory) -> Iterator[BinaryIO]:
    try:
        with run.completions.open("rb") if run.completions.is_file() else BytesIO() as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot read {run.completions}: {error.strerror}. Check its permissions."
        ) from None


def _lines_from(file: BinaryIO, offset: int) -> Iterator[Line]:
    """Yields the valid lines that start at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    for raw in file:
        if (line := parse(raw)) and type(line.get("step")) is int:
            yield line


def _sample(line: Line, max_characters: int, redact: Callable[[str], str]) -> LoggedCompletion:
    def entries(key: str) -> list[tuple[str, Any]]:
        return list(value.items()) if isinstance(value := line.get(key), dict) else []

    def notes(key: str) -> dict[str, str]:
        return {name: _clipped(redact(_text(value))) or "" for name, value in entries(key)}

    return LoggedCompletion(
        text=_clipped(line.get("completion"), max_characters) or "",
        reward=_number(line.get("reward")),
        advantage=_number(line.get("advantage")),
        terms={name: _number(value) for name, value in entries("rewards")},
        extracted=_clipped(line.get("extracted")),
        truncated=bool(line.get("truncated")),
        length=_number(line.get("length")),
        failures=notes("failures"),
        extra=notes("extra"),
        transcript=_clipped(_transcript(line.get("transcript")), max_characters),
    )


def _transcript(messages: Any) -> str | None:
    """Formats an episode as one paragraph for each message, with any tool calls."""
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        return None
    paragraphs = []
    for message in messages:
        calls = message.get("tool_calls")
        written = map(_call, calls) if isinstance(calls, list) else [calls]
        parts = [message.get("reasoning_content"), message.get("content"), *written]
        body = "\n".join(_text(part) for part in parts if part)
        speaker = " ".join(_text(message[key]) for key in ("role", "name") if message.get(key))
        paragraphs.append(f"{speaker}: {body}")
    return "\n\n".join(paragraphs) or None


def _call(call: Any) -> Any:
    """Writes a tool call as `calls name(key=value)`. A log may have anything in its place."""
    match call:
        case {"function": {"name": name, "arguments": dict(arguments)}}:
            pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in arguments.items())
            return f"calls {name}({', '.join(pairs)})"
    return call


def _text(value: Any) -> str:
    if value is None:
        return ""
    return mask_secrets(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and abs(value) <= sys.float_info.max else None


def _clipped(value: Any, most: int = 300) -> str | None:
    if value is None:
        return None
    text = _text(value)
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-most // 2 :]}"
