"""The main loop of a worker process, and the messages that it exchanges with `worker.py`."""

import asyncio
import contextlib
import functools
import inspect
import os
import pickle
import pkgutil
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle

from pmetal.errors import PmetalError
from pmetal.masking import mask_secrets
from pmetal.ops import descriptors

START = 0  # the number of the first message, which tells the worker which handler to load
_LENGTH = struct.Struct("!Q")


def frame(message: Any) -> bytes:
    body = cloudpickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def main(descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    descriptors.raise_limit()  # an async judge may open a connection for each completion of a step
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        _serve(channel)


def _serve(channel: socket.socket) -> None:
    """Answers requests. A synchronous handler runs on the main thread, outside any event loop.

    It is therefore free to use signal alarms, or to run an event loop of its own. If it has
    `returns_futures` set, it may return a future, and later requests do not wait for that.
    """
    handler, stream = None, channel.makefile("rb")
    _, (entry, arguments) = _read(stream)
    with _reporting(channel.sendall, START):
        handler = pkgutil.resolve_name(entry)(*arguments)
    if handler is None:
        return
    is_async = inspect.iscoroutinefunction(handler)
    channel.sendall(frame((START, is_async or hasattr(handler, "returns_futures"), None)))
    if is_async:
        asyncio.run(_serve_async(channel, handler))
    sending = threading.Lock()

    def send(data: bytes) -> None:
        with sending:
            channel.sendall(data)

    def answer(number: int, future: Future[Any]) -> None:
        with _reporting(send, number):
            send(frame((number, future.result(), None)))

    while True:
        number, request = _read(stream)
        with _reporting(send, number):
            if isinstance(result := handler(request), Future):
                result.add_done_callback(functools.partial(answer, number))
            else:
                send(frame((number, result, None)))


async def _serve_async(channel: socket.socket, handler: Callable[[Any], Awaitable[Any]]) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def answer(number: int, request: Any) -> None:
        with _reporting(writer.write, number):
            writer.write(frame((number, await handler(request), None)))

    running = set()  # the loop holds its tasks only weakly
    while True:
        task = asyncio.create_task(answer(*await receive(reader)))
        running.add(task)
        task.add_done_callback(running.discard)


def _read(stream: BinaryIO) -> Any:
    """Reads one message. Raises EOFError once the trainer has exited."""
    stream.read(_LENGTH.size)  # a pickle marks its own end
    return pickle.load(stream)


@contextlib.contextmanager
def _reporting(send: Callable[[bytes], None], number: int) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # including a user's call to sys.exit()
        send(frame((number, None, _describe(error))))


def _describe(error: BaseException) -> str:
    if isinstance(error, PmetalError):
        return mask_secrets(str(error))
    package = f"{Path(__file__).parents[1]}{os.sep}"
    ours = (package, contextlib.__file__, inspect.getfile(Future), "<frozen")
    frames = traceback.extract_tb(error.__traceback__)
    # The outermost frame that is not ours is the user's own line, above any library that it called.
    place = next((f for f in frames if not f.filename.startswith(ours)), None)
    where = f" ({Path(place.filename).name} line {place.lineno})" if place else ""
    return f"{type(error).__name__}: {mask_secrets(str(error)):.300}{where}"
