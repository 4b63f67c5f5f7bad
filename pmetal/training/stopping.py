"""Signals and `--timeout` end a run at once, except while it is writing down a finished step."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Self

from pmetal.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)
TIMEOUT = "--timeout"


class StopRequested(BaseException):
    """Raised wherever the main thread is. As with KeyboardInterrupt, no library catches it."""


class Stopper:
    def __init__(self, timeout: float | None, at_once: bool) -> None:
        """Without `at_once`, a stop waits for `poll`: ranks have to leave a step together."""
        self.reason: str | None = None
        self._deadline = time.monotonic() + timeout if timeout else None
        self._at_once, self._armed = at_once, False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS if self._deadline else _SIGNALS[:-1]:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
            if self._deadline:
                signal.setitimer(signal.ITIMER_REAL, max(1e-3, self._deadline - time.monotonic()))
                self._undo.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        if sys.platform == "darwin" and shutil.which("caffeinate"):  # holds off idle sleep
            awake = subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
            self._undo.enter_context(awake)
            self._undo.callback(awake.terminate)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that can be thrown away."""
        self._armed = self._at_once
        try:
            if self._armed and self.poll():
                raise StopRequested
            yield
        finally:
            self._armed = False

    def poll(self) -> str | None:
        if self._deadline and time.monotonic() >= self._deadline:
            self.reason = self.reason or TIMEOUT
        return self.reason

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.reason == "SIGINT":
            os._exit(Interrupted.exit_status)
        if self.reason is None or number == signal.SIGINT:
            self.reason = TIMEOUT if number == signal.SIGALRM else signal.Signals(number).name
        if self._armed:
            self._armed = False
            raise StopRequested
