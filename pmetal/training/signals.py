"""Stops a run on a signal or `--timeout`: at once, unless it is recording a finished step."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self

from pmetal.errors import Interrupted

TIMEOUT = "--timeout"
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WAKE = signal.SIGALRM  # from the watching thread to the main one, even in a system call


class StopRequested(BaseException):
    """Interrupts the main thread. Like KeyboardInterrupt, it is not caught as an Exception."""


class Stopper:
    def __init__(
        self,
        timeout: float | None = None,
        at_once: bool = True,
        is_lost: Callable[[], bool] = lambda: False,
    ) -> None:
        """Several ranks must stop at the same step, so they pass `at_once=False` and call `poll`.

        If `is_lost` says that another rank has died, the stop is immediate all the same.
        """
        self.reason: str | None = None
        self._began, self._timeout = time.monotonic(), timeout
        self._at_once, self._is_lost = at_once, is_lost
        self._armed = False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (*_SIGNALS, _WAKE):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    earlier = signal.signal(number, self._handle)
                    self._undo.callback(signal.signal, number, earlier or signal.SIG_DFL)
            over = threading.Event()
            watcher = threading.Thread(target=self._watch, args=(over,), name="stop", daemon=True)
            watcher.start()
            self._undo.callback(watcher.join)
            self._undo.callback(over.set)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that a stop may interrupt, because it can be done again after a resume."""
        try:
            self._armed = True
            self._raise_if_due()
            yield
        except Exception:
            if not self._armed:  # an import in C turns whatever interrupts it into its own error
                raise StopRequested from None
            raise
        finally:
            self._armed = False

    def poll(self) -> str | None:
        if self._timeout and self.elapsed >= self._timeout:
            self.reason = self.reason or TIMEOUT
        return self.reason

    def _is_due(self) -> bool:
        return self._armed and (self._is_lost() or (self._at_once and self.poll() is not None))

    def _raise_if_due(self) -> None:
        if self._is_due():
            self._armed = False
            raise StopRequested

    def _watch(self, over: threading.Event) -> None:
        while not over.wait(0.1):
            if self._is_due():
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.reason == "SIGINT":
            os._exit(Interrupted.exit_status)
        if number == signal.SIGINT or (number != _WAKE and self.reason is None):
            self.reason = signal.Signals(number).name
        self._raise_if_due()


def relax_gpu_watchdog() -> None:
    """Stops macOS from killing long GPU commands while the display is on.

    The GPU's driver reads the variable as Metal starts, so call this before MLX is first used.
    """
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")


@contextlib.contextmanager
def awake() -> Iterator[None]:
    """Keeps a Mac from idle sleep for as long as this process lives."""
    if sys.platform != "darwin" or not shutil.which("caffeinate"):
        yield
        return
    command = ["caffeinate", "-i", "-w", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0) as caffeinate:
        try:
            yield
        finally:
            caffeinate.terminate()
