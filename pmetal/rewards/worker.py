"""A process that answers calls, and is killed and replaced when one hangs.

multiprocessing's spawn would run the user's main script again, and its pools neither overlap
coroutines nor outlive a crash. The other end is `worker_main.py`.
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
from contextlib import suppress
from typing import Any

from pmetal.errors import InputError
from pmetal.rewards.worker_main import START, frame, receive

_START_SECONDS = 600.0
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from pmetal.rewards.worker_main import main; main(int(sys.argv.pop()))"
)
# The warden leads the worker's process group, and kills it when our end of its pipe closes, as it
# does even on SIGKILL. A thread in the worker could not: a hung regex never lets go of the GIL.
_WARDEN = ["/bin/sh", "-c", "trap '' INT HUP; read _; kill -s KILL -- -$$"]


class CallError(Exception):
    """The call raised."""


class WorkerLost(CallError):
    """The call timed out, or its process died."""


class Worker:
    """Serves what `entry(*arguments)` returns, where `entry` is "module:function".

    It starts when first needed. Calls run in order, or overlap if what is served is async.
    """

    def __init__(self, entry: str, *arguments: Any) -> None:
        self._recipe = (entry, arguments)
        self._process: _Process | None = None
        self._turn = asyncio.Lock()

    async def call(self, request: Any, timeout: float) -> Any:
        async with self._turn:
            process = await self._running()
            reply = process.send(request, timeout)
            if not process.overlaps:
                return await reply
        try:
            return await reply
        except WorkerLost:
            if not process.was_shared:
                raise
        # Any of the calls that shared the process may have been the cause, so each is tried alone.
        async with self._turn:
            await (await self._running()).idle()
            return await (await self._running()).send(request, timeout)

    async def start(self, name: str) -> None:
        try:
            async with self._turn:
                await self._running()
        except CallError as error:
            raise InputError(f"Cannot load {name}: {error}") from None

    def close(self) -> None:
        if self._process:
            self._process.kill("was stopped")

    async def _running(self) -> "_Process":
        if self._process is None or self._process.dead:
            self._process = process = _Process()
            try:
                await process.start(self._recipe)
            except BaseException:
                process.kill("did not start")
                raise
        return self._process


class _Process:
    def __init__(self) -> None:
        self.dead = False
        self.overlaps = False
        self.was_shared = False  # since it was last idle
        self._numbers = itertools.count(START)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, it is out of reach of Ctrl-C, and its children die with it.
            self._warden = subprocess.Popen(
                _WARDEN, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
            )
            path = json.dumps([str(folder) for folder in sys.path])
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, str(theirs.fileno()), path],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                process_group=self._warden.pid,
            )

    async def start(self, recipe: tuple[str, tuple[Any, ...]]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._listener = asyncio.create_task(self._listen(reader))
        self.overlaps = await self.send(recipe, _START_SECONDS)

    def send(self, request: Any, timeout: float) -> asyncio.Future[Any]:
        assert self._writer
        number, loop = next(self._numbers), asyncio.get_running_loop()
        try:
            self._writer.write(frame((number, request)))
        except (pickle.PicklingError, TypeError) as error:
            raise CallError(f"its arguments cannot be sent to a process: {error}") from None
        self.was_shared = bool(self._waiting)
        reply = self._waiting[number] = loop.create_future()
        timer = loop.call_later(timeout, self.kill, f"timed out after {timeout:g} s")
        reply.add_done_callback(lambda _: timer.cancel())
        return reply

    async def idle(self) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting.values())

    def kill(self, reason: str | None) -> None:
        if self.dead:
            return
        self.dead = True
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for zombies
            os.killpg(self._warden.pid, signal.SIGKILL)
        self._child.kill()  # in case it left the group
        self._warden.communicate()
        status = self._child.wait()
        if self._writer:
            self._writer.transport.abort()
        else:
            self._socket.close()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(WorkerLost(reason or f"its process died (status {status})"))
        self._waiting.clear()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(EOFError, OSError):  # macOS's ENOTCONN is no ConnectionError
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
