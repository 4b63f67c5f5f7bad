"""Runs an asyncio event loop in a background thread, since MLX occupies the main thread."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")


class LoopThread:
    """A thread with an event loop, on which other threads can start coroutines."""

    def __init__(self, name: str) -> None:
        self.resources = contextlib.AsyncExitStack()  # `close` closes these on the loop
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        """Cancels unfinished tasks, closes `resources`, and stops the thread."""
        if self._loop.is_closed():
            return
        self.start(self._stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _stop(self) -> None:
        await _cancel_other_tasks()
        await self.resources.aclose()
        await _cancel_other_tasks()  # a server may have accepted connections meanwhile
        await asyncio.sleep(0)  # sockets close on the loop's next iteration


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
