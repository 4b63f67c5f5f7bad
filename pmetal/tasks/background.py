"""The thread on which all HTTP runs, since the main one belongs to MLX."""

import asyncio
import contextlib
import os
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from aiohttp import web

from pmetal.errors import InputError

T = TypeVar("T")


def bind(host: str, port: int, flags: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "No such host"
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Change {flags}.") from None


class Background:
    def __init__(self) -> None:
        self.resources = contextlib.AsyncExitStack()  # closed on the loop, at the end
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.start(self._stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def serve(self, app: web.Application, listener: socket.socket) -> None:
        self.start(self._serve(app, listener)).result()

    async def _serve(self, app: web.Application, listener: socket.socket) -> None:
        # A client that leaves cancels its handler. No access log: a path may hold a token.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self.resources.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()

    async def _stop(self) -> None:
        await _cancel_the_rest()
        await self.resources.aclose()
        await _cancel_the_rest()  # connections that were accepted meanwhile


async def _cancel_the_rest() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
