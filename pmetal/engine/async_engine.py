"""Carries requests from the HTTP thread to the engine's, and sampled tokens back."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from pmetal.engine.engine import Engine
from pmetal.engine.sequence import Request, Sequence

_IDLE_S = 0.2


@dataclass(eq=False)
class _RequestStream:
    request: Request
    eager: bool
    deliver: Callable[[list[tuple[int, float]] | None], object]  # None follows the last tokens
    seq: Sequence | None = None
    delivered: int = 0


class AsyncEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._streams: dict[Sequence, _RequestStream] = {}

    async def sample(self, request: Request, eager: bool) -> AsyncGenerator[tuple[int, float]]:
        """Tokens and log-probs: as they come if `eager`, else at the end. Closing frees the seq."""
        arrivals: asyncio.Queue[list[tuple[int, float]] | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        stream = _RequestStream(
            request, eager, lambda x: loop.call_soon_threadsafe(arrivals.put_nowait, x)
        )
        self._inbox.put(functools.partial(self._submit, stream))
        try:
            while (tokens := await arrivals.get()) is not None:
                for token in tokens:
                    yield token
        finally:
            self._inbox.put(functools.partial(self._cancel, stream))

    def wake(self) -> None:
        """From any thread: ends the wait of an idle `work`."""
        self._inbox.put(lambda: None)

    def work(self) -> None:
        """On the engine's thread: one pass, or a short wait for something to do."""
        with contextlib.suppress(queue.Empty):
            self._inbox.get(block=not self.engine.busy, timeout=_IDLE_S)()
            while True:
                self._inbox.get_nowait()()
        if self.engine.busy:
            for seq in dict.fromkeys(self.engine.step()):
                self._deliver(seq)

    def _submit(self, stream: _RequestStream) -> None:
        stream.seq = self.engine.submit(stream.request)
        self._streams[stream.seq] = stream

    def _cancel(self, stream: _RequestStream) -> None:
        if stream.seq and self._streams.pop(stream.seq, None):
            self.engine.cancel(stream.seq)

    def _deliver(self, seq: Sequence) -> None:
        stream = self._streams[seq]
        if stream.eager or seq.finish:
            start, stream.delivered = stream.delivered, len(seq.ids)
            stream.deliver(list(zip(seq.ids[start:], seq.logprobs[start:], strict=True)))
        if seq.finish:
            self._streams.pop(seq).deliver(None)
