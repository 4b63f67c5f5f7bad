"""Opens listening sockets, and serves HTTP on a background thread."""

import asyncio
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError

from pmetal.errors import InputError
from pmetal.threads import LoopThread

logger = logging.getLogger(__name__)

# Requests are parsed and rendered on threads. With many, a quick one need not wait for slow ones.
_WORKER_THREADS = 64
_CLIENT_FAULTS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)

# aiohttp logs a traceback when a client hangs up or sends broken HTTP, which is not our error.
logger.addFilter(lambda log: not (log.exc_info and isinstance(log.exc_info[1], _CLIENT_FAULTS)))


def bind(host: str, port: int, flags: str) -> socket.socket:
    """Opens a listening socket. An error tells the user to change `flags`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "No such host"
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Change {flags}.") from None


class HTTPThread(LoopThread):
    """The event loop on which pmetal's HTTP servers and clients run."""

    def __init__(self) -> None:
        super().__init__("http")

    def serve(self, app: web.Application, listener: socket.socket) -> None:
        self.start(self._serve(app, listener)).result()

    async def _serve(self, app: web.Application, listener: socket.socket) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKER_THREADS))
        # A client that disconnects cancels its handler. The access log is off, because the path
        # of an episode holds its secret token.
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=1
        )
        await runner.setup()
        self.resources.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
