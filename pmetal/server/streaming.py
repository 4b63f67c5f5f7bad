"""Decodes a completion token by token, and finds stop strings in it."""

from collections.abc import Callable, Iterable, Sequence

_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class StreamedText:
    """The text of a growing completion. It holds whole characters only, up to any stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Iterable[str]) -> None:
        self.text = ""
        self.is_stopped = False
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        # A token's text can depend on the one before it, so the last ids are kept as context.
        self._read: list[int] = []
        self._unread: list[int] = []

    @property
    def settled(self) -> str:
        """The part of `text` that is safe to send, since no stop string can begin in it."""
        return self.text if self.is_stopped else before_any(self.text, self._stops)

    def add(self, token: int) -> None:
        self._unread.append(token)
        if (piece := self._piece()) and not piece.endswith(_PARTIAL):
            self._append(piece)

    def finish(self) -> str:
        if not self.is_stopped:
            self._append(self._piece())
        return self.text

    def _piece(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]

    def _append(self, piece: str) -> None:
        self._read, self._unread = self._unread, []
        known, self.text = len(self.text), self.text + piece
        places = [self.text.find(stop, max(0, known - len(stop))) for stop in self._stops]
        if found := [place for place in places if place >= 0]:
            self.text, self.is_stopped = self.text[: min(found)], True


def before_any(text: str, marks: Iterable[str]) -> str:
    """Returns `text` without any suffix that could be the start of one of `marks`."""
    begun = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return text[: len(text) - max(begun, default=0)]
