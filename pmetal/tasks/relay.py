"""Carries requests from the HTTP thread to the engine's, and sampled tokens back."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from pmetal.rollout.engine import Engine
from pmetal.rollout.rows import Request, Row

_IDLE_S = 0.2


@dataclass(eq=False)
class _Order:
    request: Request
    eager: bool
    deliver: Callable[[list[tuple[int, float]] | None], object]  # None follows the last tokens
    row: Row | None = None
    delivered: int = 0


class Relay:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._orders: dict[Row, _Order] = {}

    async def sample(self, request: Request, eager: bool) -> AsyncGenerator[tuple[int, float]]:
        """Tokens and log-probs: as they come if `eager`, else at the end. Closing frees the row."""
        arrivals: asyncio.Queue[list[tuple[int, float]] | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        order = _Order(request, eager, lambda x: loop.call_soon_threadsafe(arrivals.put_nowait, x))
        self._inbox.put(functools.partial(self._submit, order))
        try:
            while (tokens := await arrivals.get()) is not None:
                for token in tokens:
                    yield token
        finally:
            self._inbox.put(functools.partial(self._cancel, order))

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
            for row in dict.fromkeys(self.engine.step()):
                self._deliver(row)

    def _submit(self, order: _Order) -> None:
        order.row = self.engine.submit(order.request)
        self._orders[order.row] = order

    def _cancel(self, order: _Order) -> None:
        if order.row and self._orders.pop(order.row, None):
            self.engine.cancel(order.row)

    def _deliver(self, row: Row) -> None:
        order = self._orders[row]
        if order.eager or row.finish:
            start, order.delivered = order.delivered, len(row.ids)
            order.deliver(list(zip(row.ids[start:], row.logprobs[start:], strict=True)))
        if row.finish:
            self._orders.pop(row).deliver(None)
