"""The thread on which all HTTP runs, and the sockets that it listens on."""

import os
import socket

from aiohttp import web

from pmetal.errors import InputError
from pmetal.threads import LoopThread


def bind(host: str, port: int, flags: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "No such host"
        raise InputError(f"Cannot listen on {host}:{port}: {cause}. Change {flags}.") from None


class HTTPThread(LoopThread):
    def __init__(self) -> None:
        super().__init__("http")

    def serve(self, app: web.Application, listener: socket.socket) -> None:
        self.start(self._serve(app, listener)).result()

    async def _serve(self, app: web.Application, listener: socket.socket) -> None:
        # A client that leaves cancels its handler. No access log: a path may hold a token.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self.resources.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
