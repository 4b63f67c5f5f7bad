"""Limits how many calls of one handler run at once, and starts the processes that they need."""

import asyncio
from collections.abc import Callable
from typing import Any

from pmetal.rewards.worker import Worker


class WorkerPool:
    """Runs up to `size` calls at once: in one process if the handler is async, or else in one each.

    With no `size`, a plain handler's calls run in order, and an async one's have no limit.
    """

    def __init__(self, make_worker: Callable[[], Worker], size: int | None) -> None:
        self._workers = [make_worker() for _ in range(size or 1)]
        self._slots = asyncio.Semaphore(size) if size else None
        self._idle = self._workers[::-1]  # a stack, so that a process starts only when all are busy

    async def call(self, request: Any, timeout: float) -> Any:
        first = self._workers[0]
        if not self._slots:
            return await first.call(request, timeout)
        async with self._slots:
            if await first.is_async():
                return await first.call(request, timeout)
            worker = self._idle.pop()
            try:
                return await worker.call(request, timeout)
            finally:
                self._idle.append(worker)

    async def start(self, name: str) -> None:
        await self._workers[0].start(name)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
