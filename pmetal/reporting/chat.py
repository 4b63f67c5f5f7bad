"""Shows a chat's replies in a terminal as they are written: one as a stream, or two in columns."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TextIO

import click
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from pmetal.reporting.text import inert

_SIGNS = {"call": "-> ", "result": "<- "}
_RESULT_CHARACTERS = 500
_GAP = 3  # between the columns


@dataclass(frozen=True)
class Passage:
    """A part of a reply. Its text only ever grows."""

    kind: Literal["thinking", "answer", "call", "result"]
    text: str

    @property
    def shown(self) -> str:
        is_long = self.kind == "result" and len(self.text) > _RESULT_CHARACTERS
        text = self.text[:_RESULT_CHARACTERS] + "..." if is_long else self.text
        return _SIGNS.get(self.kind, "") + inert(text)


@dataclass(frozen=True)
class ShownReply:
    name: str  # of the side that wrote it
    passages: Sequence[Passage]
    cut_short: str | None = None  # why it did not end by itself

    def text(self, kind: str) -> str:
        return "\n".join(passage.text for passage in self.passages if passage.kind == kind)


class StreamView:
    """Writes one reply's answer to `out`, and all else dimmed to stderr."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._number = self._written = 0  # the passage being written, and its characters so far

    def show(self, replies: Sequence[ShownReply]) -> None:
        passages = replies[0].passages
        for number, passage in enumerate(passages[self._number :], self._number):
            if number > self._number:
                self._write(passages[self._number], "\n")
                self._number, self._written = number, 0
            if new := passage.shown[self._written :]:
                self._write(passage, new)
                self._written += len(new)

    def finish(self, replies: Sequence[ShownReply]) -> None:
        self.show(replies)
        [reply] = replies
        if reply.passages:
            self._write(reply.passages[-1], "\n")
        if reply.cut_short:
            click.secho(reply.cut_short, fg="yellow", err=True)

    def close(self) -> None:
        """Does nothing, since a stream leaves the terminal as it found it."""

    def _write(self, passage: Passage, text: str) -> None:
        if passage.kind == "answer":
            click.echo(text, self._out, nl=False)
        else:
            click.secho(text, dim=True, nl=False, err=True)


class ColumnView:
    """Shows replies side by side: their last lines while they grow, and then all of them."""

    def __init__(self, out: TextIO) -> None:
        self._console = Console(file=out, markup=False, emoji=False, highlight=False)
        self._live = Live(console=self._console, transient=True, refresh_per_second=8)

    def show(self, replies: Sequence[ShownReply]) -> None:
        if self._console.is_interactive:
            self._live.update(_SideBySide(replies, ends_only=True))
            self._live.start()

    def finish(self, replies: Sequence[ShownReply]) -> None:
        self.close()
        self._console.print(_SideBySide(replies, ends_only=False))

    def close(self) -> None:
        self._live.stop()


@dataclass(frozen=True)
class _SideBySide:
    replies: Sequence[ShownReply]
    ends_only: bool  # shows no more lines than the screen has, since only those can be redrawn

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = max(2, (options.max_width - _GAP) // len(self.replies))
        columns = []
        for reply in self.replies:
            texts = [Text(p.shown, "" if p.kind == "answer" else "dim") for p in reply.passages]
            texts += [Text(reply.cut_short, "yellow")] if reply.cut_short else []
            lines = [line for text in texts for line in text.wrap(console, width)]
            kept = lines[-max(1, console.height - 3) :] if self.ends_only else lines
            columns.append([Text(reply.name, "bold"), *kept])
        for row in itertools.zip_longest(*columns, fillvalue=Text()):
            line = Text(no_wrap=True, overflow="crop")
            for cell in row:
                line.append(cell).append(" " * (width + _GAP - cell.cell_len))
            line.rstrip()
            yield line
