"""Sends episodes' turns to the engine in rounds, so that no batch depends on the tools' timing.

A batch's make-up changes the rounding of its log-probs, and so of the update. Tools run as soon as
their turn ends, while the rest of the round decodes. The next round starts once all have returned.
"""

import asyncio
import contextlib
from collections.abc import Callable

_POLL_S = 0.05


class Rounds:
    """Counts the episodes that are at work, and holds back those that are ready for a turn."""

    def __init__(self, is_late: Callable[[], bool]) -> None:
        """While `is_late` holds, a round starts without the episodes that are not ready."""
        self._is_late = is_late
        self._working = 0
        self._settled = asyncio.Event()
        self._ready: list[tuple[int, asyncio.Future[None]]] = []

    def add(self, episodes: int) -> None:
        """Counts episodes that have started or, if the number is negative, finished."""
        self._working += episodes
        if self._working > 0:
            self._settled.clear()
        else:
            self._settled.set()

    async def next(self, key: int) -> None:
        """Waits for the next round, in which turns are submitted in the order of their keys."""
        self._ready.append((key, released := asyncio.get_running_loop().create_future()))
        self.add(-1)
        await released

    async def settle(self) -> None:
        """Waits until every episode is ready or finished, or a tool is late."""
        while self._working > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), _POLL_S)
            if self._is_late():
                return

    async def release(self) -> bool:
        """Starts a round. Returns once the engine has its requests, with whether there are any."""
        ready, self._ready = sorted(self._ready, key=lambda pair: pair[0]), []
        self.add(len(ready))
        for _, released in ready:
            released.set_result(None)
        await asyncio.sleep(0)
        return bool(ready)
