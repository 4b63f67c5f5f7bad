"""Runs collective operations between ranks, with a heartbeat that detects a dead rank.

A collective blocks for ever if another rank has frozen, and no signal interrupts it. So all
collectives run on a background thread. Every second that thread sends a heartbeat: an all-gather
in which each rank says whether it is busy or is waiting for an exchange. The exchange runs once
every rank is waiting. If a heartbeat does not return, a rank is lost, and the main thread, which
is never blocked in a collective, can still save the run.

MLX's lazy arrays and streams belong to the thread that made them. So only NumPy arrays pass
between the two threads, and the background thread has its own CPU stream.
"""

import atexit
import contextlib
import enum
import functools
import os
import queue
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import numpy as np

from pmetal.errors import RunError

SILENCE_S = 60.0  # a rank counts as lost after this long without a heartbeat
_BEAT_S = 1.0
_CHUNK = 2**22  # elements per collective, so that each is brief even on a slow network


class Kind(enum.IntEnum):
    """What a rank is waiting to do, as it reports in each heartbeat."""

    BUSY = 0
    SUM = 1
    GATHER = 2
    FAIL = 3  # sends an error message to the other ranks, whatever they are waiting for
    LEAVE = 4


class RankLost(RunError):
    """A rank died, froze or was cut off."""


@dataclass
class Exchange:
    """One collective operation that the main thread has requested, and its result."""

    kind: Kind
    data: np.ndarray  # float32 for a sum, which is made in place; otherwise bytes
    kinds: list[Kind] = field(default_factory=list)  # the kind that each rank requested
    parts: list[bytes] = field(default_factory=list)  # the bytes that each rank sent
    done: threading.Event = field(default_factory=threading.Event)


class Heartbeat:
    """Owns the background thread that sends heartbeats and runs exchanges."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self.rank, self.size, self._group = group.rank(), group.size(), group
        self._requests: queue.SimpleQueue[Exchange] = queue.SimpleQueue()
        self._last_beat = time.monotonic()
        self._loss: str | None = None
        self._thread = threading.Thread(target=self._serve, name="ranks", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def loss(self) -> str | None:
        """Returns why the connection to the other ranks is lost, or None if it is not."""
        if self._loss is None and time.monotonic() - self._last_beat > SILENCE_S:
            self._loss = f"Another rank has been silent for {SILENCE_S:g} s."
        return self._loss

    def exchange(self, kind: Kind, data: np.ndarray) -> Exchange:
        """Runs one exchange. It waits for the other ranks as long as their heartbeats arrive."""
        request = Exchange(kind, data)
        if not self.loss():
            self._requests.put(request)
        while not self.loss() and not request.done.wait(0.1):
            pass
        if not request.done.is_set():
            raise RankLost(f"{self._loss} Check the machines and the network.")
        return request

    def _serve(self) -> None:
        self._stream = mx.new_stream(mx.Device(mx.cpu))
        request = None
        try:
            while self._loss is None:
                with contextlib.suppress(queue.Empty):
                    request = request or self._requests.get(timeout=_BEAT_S)
                answer = (request.kind, request.data.size) if request else (Kind.BUSY, 0)
                kinds, sizes = self._gather(np.array(answer, np.int64)).T.tolist()
                if request and Kind.BUSY not in kinds:
                    self._carry_out(request, [Kind(kind) for kind in kinds], sizes)
                    request.done.set()
                    request = None
                    if Kind.LEAVE in kinds:
                        self._loss = f"Rank {kinds.index(Kind.LEAVE)} has ended."
        except RuntimeError:
            self._loss = self._loss or "The connection to another rank was lost."
        mx.clear_streams()

    def _carry_out(self, request: Exchange, kinds: list[Kind], sizes: list[int]) -> None:
        request.kinds, data = kinds, request.data
        if set(kinds) == {Kind.SUM} and len(set(sizes)) == 1:
            for start in range(0, data.size, _CHUNK):
                part = data[start : start + _CHUNK]
                total = mx.distributed.all_sum(
                    mx.array(part), group=self._group, stream=self._stream
                )
                part[:] = self._result(total)
            request.parts = [b""] * self.size
        elif Kind.FAIL in kinds or set(kinds) == {Kind.GATHER}:
            sizes = [0 if kind == Kind.SUM else n for kind, n in zip(kinds, sizes, strict=True)]
            padded = np.zeros(max(1, *sizes), np.uint8)
            padded[: sizes[self.rank]] = data[: sizes[self.rank]]
            chunks = np.split(padded, range(_CHUNK, padded.size, _CHUNK))
            rows = np.concatenate([self._gather(chunk) for chunk in chunks], axis=1)
            request.parts = [row[:n].tobytes() for row, n in zip(rows, sizes, strict=True)]

    def _gather(self, row: np.ndarray) -> np.ndarray:
        own = mx.array(row[None])
        return self._result(mx.distributed.all_gather(own, group=self._group, stream=self._stream))

    def _result(self, collective: mx.array) -> np.ndarray:
        if self._loss:
            raise RuntimeError(self._loss)
        mx.eval(collective)
        self._last_beat = time.monotonic()
        return np.array(collective)

    def _leave(self) -> None:
        """Waits for all ranks before exiting, since the launcher kills the rest when one fails."""
        with contextlib.suppress(RankLost):
            self.exchange(Kind.LEAVE, np.empty(0, np.uint8))
        self._thread.join(2 * _BEAT_S)
        if self._thread.is_alive():  # it is stuck in a collective, which MLX waits for at exit
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(RunError.exit_status)


@functools.cache
def connect() -> Heartbeat | None:
    """Joins the other ranks, once per process. Returns None if this is the only rank."""
    if not os.environ.keys() & {"MLX_RANK", "OMPI_COMM_WORLD_RANK"}:
        return None
    try:
        hostfile = os.environ.get("MLX_HOSTFILE")
        if hostfile and not Path(hostfile).read_text().strip():  # `mlx.launch` with one host
            return None
        group = mx.distributed.init(strict=True)
    except (RuntimeError, ValueError, OSError) as error:
        raise RunError(
            f"Cannot join the other ranks: {error}. Check the hostfile's addresses and the "
            "firewall. To train on one machine, unset MLX_RANK."
        ) from None
    return Heartbeat(group) if group.size() > 1 else None
