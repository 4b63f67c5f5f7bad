"""Runs calls in a worker process, which is killed and replaced if a call hangs.

`multiprocessing` does not fit: its spawn method runs the user's main script again, and its pools
neither run coroutines concurrently nor survive a crash. The worker's side is `worker_main.py`.
"""

import asyncio
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from pmetal.errors import InputError
from pmetal.masking import mask_secrets
from pmetal.rewards.worker_main import START, frame, receive

_START_SECONDS = 600.0
_TICK_SECONDS = 0.1
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from pmetal.rewards.worker_main import main; main(int(sys.argv.pop()))"
)
# The watchdog leads the worker's process group, and kills that group when its stdin closes, which
# happens even if the trainer gets SIGKILL. A thread in the worker could not do this, because a hung
# regex never releases the GIL.
_WATCHDOG = ["/bin/sh", "-c", "trap '' INT HUP; read _; kill -s KILL -- -$$"]


class CallError(Exception):
    """The call failed in the worker."""


class WorkerLost(CallError):
    """The call timed out, or its process died."""


class WorkerDied(WorkerLost):
    """The process crashed, or something else killed it."""


class Worker:
    """A process that passes each request to a handler, and sends back the result.

    `entry` is "module:function", and `entry(*arguments)` returns the handler. The process starts
    when it is first needed. Calls run in order, or concurrently if the handler is async. It has
    this process's environment variables, unless `variables` are given in their place.
    """

    def __init__(
        self, entry: str, *arguments: Any, variables: dict[str, str] | None = None
    ) -> None:
        self._setup, self._variables = (entry, arguments), variables
        self._is_async: bool | None = None
        self._process: _Process | None = None
        self._lock = asyncio.Lock()

    async def call(self, request: Any, timeout: float) -> Any:
        """Returns the handler's result. Time spent queued or suspended is not part of `timeout`."""
        process = None
        try:
            async with self._lock:
                process = await self._running()
                reply = process.send(request, timeout)
                if not process.is_async:
                    return await reply
            return await reply
        except WorkerLost as error:
            if not isinstance(error, WorkerDied) and not (process and process.was_shared):
                raise
        # This call may not be to blame: the process may have been killed from outside, or another
        # call may have hung it. So the call gets one more try, alone.
        async with self._lock:
            await (await self._running()).idle()
            return await (await self._running()).send(request, timeout)

    async def start(self, name: str) -> None:
        try:
            async with self._lock:
                await self._running()
        except CallError as error:
            raise InputError(f"Cannot load {name}: {error}") from None

    async def is_async(self) -> bool:
        """Whether the handler is async. Starts the process, if none has yet loaded the handler."""
        if self._is_async is None:
            async with self._lock:
                await self._running()
        return bool(self._is_async)

    def close(self) -> None:
        if self._process:
            self._process.kill("was stopped")

    async def _running(self) -> "_Process":
        if self._process is None or self._process.dead:
            self._process = process = _Process(self._variables)
            try:
                await process.start(self._setup)
            except BaseException:
                process.kill("did not start")
                raise
            self._is_async = process.is_async
        return self._process


class _Process:
    def __init__(self, variables: dict[str, str] | None) -> None:
        self.dead = False
        self.is_async = False
        self.was_shared = False  # whether calls have overlapped since it was last idle
        self._numbers = itertools.count(START)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        output, their_output = os.pipe()
        self._relay = threading.Thread(target=_relay_output, args=(output,), daemon=True)
        self._relay.start()
        with theirs, os.fdopen(their_output, "wb"):
            # A separate process group keeps Ctrl-C from the worker, and lets us kill its children.
            self._watchdog = subprocess.Popen(
                _WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
            )
            path = json.dumps([str(folder) for folder in sys.path])
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, str(theirs.fileno()), path],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )

    async def start(self, setup: tuple[str, tuple[Any, ...]]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._listener = asyncio.create_task(self._listen(reader))
        self.is_async = await self.send(setup, _START_SECONDS)

    def send(self, request: Any, timeout: float) -> asyncio.Future[Any]:
        assert self._writer
        number, loop = next(self._numbers), asyncio.get_running_loop()
        try:
            self._writer.write(frame((number, request)))
        except (pickle.PicklingError, TypeError) as error:
            raise CallError(f"its arguments cannot be sent to a process: {error}") from None
        self.was_shared = bool(self._waiting)
        reply = self._waiting[number] = loop.create_future()
        timer = loop.create_task(self._kill_after(timeout))
        reply.add_done_callback(lambda _: timer.cancel())
        return reply

    async def idle(self) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting.values())

    def kill(self, reason: str | None) -> None:
        if self.dead:
            return
        self.dead = True
        with suppress(ProcessLookupError, PermissionError):  # macOS denies permission for zombies
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._child.kill()  # in case it left the group
        self._watchdog.communicate()
        status = self._child.wait()
        self._relay.join(1)  # a process that left the group may hold the pipe open
        if self._writer:
            self._writer.transport.abort()
        else:
            self._socket.close()
        died = f"its process died (status {status})"
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(WorkerLost(reason) if reason else WorkerDied(died))
        self._waiting.clear()

    async def _kill_after(self, timeout: float) -> None:
        """Counts short ticks, so that a suspension of any length uses up only one of them."""
        tick, left = min(_TICK_SECONDS, timeout / 10), timeout
        while left > 0:
            await asyncio.sleep(tick)
            left -= tick
        self.kill(f"timed out after {timeout:g} s")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):  # macOS raises ENOTCONN, not a ConnectionError
            while True:
                number, value, error = await receive(reader)
                reply = self._waiting.pop(number, None)
                if reply is None or reply.done():
                    continue
                if error is None:
                    reply.set_result(value)
                else:
                    reply.set_exception(CallError(error))
        self.kill(None)


def _relay_output(pipe: int) -> None:
    """Copies what a worker prints to stderr, so that printing works after the terminal closes."""
    while chunk := os.read(pipe, 1 << 16):
        with suppress(OSError), open(2, "wb", closefd=False) as stderr:
            stderr.write(os.fsencode(mask_secrets(os.fsdecode(chunk))))
    os.close(pipe)
