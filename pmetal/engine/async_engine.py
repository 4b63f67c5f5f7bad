"""An asyncio interface to the engine, which itself runs on the main thread."""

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
    deliver: Callable[[list[tuple[int, float]] | None], object]  # gets None at the end
    seq: Sequence | None = None
    delivered: int = 0


class AsyncEngine:
    """Passes requests from an event loop to the engine, and sampled tokens back.

    Coroutines call `sample`, while the engine's thread keeps calling `work`.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._streams: dict[Sequence, _RequestStream] = {}

    async def sample(self, request: Request, eager: bool) -> AsyncGenerator[tuple[int, float]]:
        """Yields each sampled token with its log-prob. Closing the generator cancels the request.

        If `eager`, tokens are yielded as they are sampled, and otherwise all at the end.
        """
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
        """Makes an idle call of `work` return. Any thread may call this."""
        self._inbox.put(lambda: None)

    def work(self, wait: bool = True) -> None:
        """Takes in new requests and runs one engine step. If idle, it may `wait` briefly."""
        with contextlib.suppress(queue.Empty):
            self._inbox.get(block=wait and not self.engine.busy, timeout=_IDLE_S)()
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
