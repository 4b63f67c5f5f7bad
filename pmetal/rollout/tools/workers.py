"""The worker processes in which tools run, and the choice of one for each call."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pmetal.rewards.worker import Worker

_GROW_AFTER_S = 0.1  # a call that has waited this long for a free worker starts another


@dataclass(eq=False)
class ToolWorker:
    process: Worker
    environments: int = 0  # how many it holds
    main_thread: asyncio.Lock = field(default_factory=asyncio.Lock)


class ToolWorkers:
    """Starts up to `size` workers, each when it is first needed. Use it on one event loop."""

    def __init__(self, setup: bytes, size: int) -> None:
        entry = "pmetal.rollout.tools.host:Host"
        self.workers = [ToolWorker(Worker(entry, setup)) for _ in range(size)]
        self._unused = self.workers[:0:-1]
        self._free: asyncio.LifoQueue[ToolWorker] = asyncio.LifoQueue()
        self._free.put_nowait(self.workers[0])
        self._began: list[float] = []  # of the calls that are running, oldest first

    @property
    def longest_call_s(self) -> float:
        return time.monotonic() - self._began[0] if self._began else 0.0

    def least_loaded(self) -> ToolWorker:
        return min(self.workers, key=lambda worker: worker.environments)

    async def ask(
        self, worker: ToolWorker | None, request: Any, timeout: float, is_async: bool = False
    ) -> tuple[Any, float]:
        """Returns the answer of `worker`, or else of any that is free, and the seconds it took.

        A plain function has its worker to itself, so that no time in a queue counts as its own.
        """
        async with self._reserved(worker) as chosen:
            await chosen.process.start("the tools")
            if not is_async:
                return await self._timed(chosen, request, timeout)
        return await self._timed(chosen, request, timeout)

    def close(self) -> None:
        for worker in self.workers:
            worker.process.close()

    async def _timed(self, worker: ToolWorker, request: Any, timeout: float) -> tuple[Any, float]:
        self._began.append(began := time.monotonic())
        try:
            return await worker.process.call(request, timeout), time.monotonic() - began
        finally:
            self._began.remove(began)

    @contextlib.asynccontextmanager
    async def _reserved(self, worker: ToolWorker | None) -> AsyncIterator[ToolWorker]:
        chosen = worker or await self._next_free()
        try:
            async with chosen.main_thread:
                yield chosen
        finally:
            if not worker:
                self._free.put_nowait(chosen)

    async def _next_free(self) -> ToolWorker:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GROW_AFTER_S if self._unused else None):
                return await self._free.get()
        return self._unused.pop() if self._unused else await self._free.get()
