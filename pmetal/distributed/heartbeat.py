"""The connection between ranks, which tells a slow rank from a dead one.

A collective blocks for ever on a rank that has frozen, and no signal interrupts it. So all of them
run on one thread, which calls the roll every second while the main thread is at its work. An
exchange takes place once the roll shows every rank ready. A roll call that does not return means
that a rank is lost, and the main thread, which was never blocked, can still save the run.

Only NumPy arrays cross between the threads, and this one has a CPU stream of its own: MLX's lazy
arrays and streams belong to the thread that made them.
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

SILENCE_S = 60.0  # after which a rank is lost
_BEAT_S = 1.0
_CHUNK = 2**22  # numbers in one collective, so that even on a slow network none is long silent


class Kind(enum.IntEnum):
    BUSY = 0
    SUM = 1
    GATHER = 2
    FAIL = 3  # its data is a message, which reaches the others whatever they asked for
    LEAVE = 4


class RankLost(RunError):
    """A rank died, froze or was cut off."""


@dataclass
class Exchange:
    kind: Kind
    data: np.ndarray  # float32 for a sum, which is made in place; otherwise bytes
    kinds: list[Kind] = field(default_factory=list)  # what each rank came for
    parts: list[bytes] = field(default_factory=list)  # and what it brought
    done: threading.Event = field(default_factory=threading.Event)


class Heartbeat:
    def __init__(self, group: mx.distributed.Group) -> None:
        self.rank, self.size, self._group = group.rank(), group.size(), group
        self._requests: queue.SimpleQueue[Exchange] = queue.SimpleQueue()
        self._heard = time.monotonic()
        self._loss: str | None = None
        self._thread = threading.Thread(target=self._serve, name="ranks", daemon=True)
        self._thread.start()
        atexit.register(self._leave)

    def loss(self) -> str | None:
        """Why no exchange is possible any more, if that is so."""
        if self._loss is None and time.monotonic() - self._heard > SILENCE_S:
            self._loss = f"Another rank has been silent for {SILENCE_S:g} s."
        return self._loss

    def exchange(self, kind: Kind, data: np.ndarray) -> Exchange:
        """Waits for the other ranks for as long as they answer the roll call."""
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
        self._heard = time.monotonic()
        return np.array(collective)

    def _leave(self) -> None:
        """Ranks exit together, since the launcher kills the rest as soon as one has failed."""
        with contextlib.suppress(RankLost):
            self.exchange(Kind.LEAVE, np.empty(0, np.uint8))
        self._thread.join(2 * _BEAT_S)
        if self._thread.is_alive():  # inside a collective, which MLX would wait for at exit
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(RunError.exit_status)


@functools.cache
def connect() -> Heartbeat | None:
    """The process's one link. None unless it was launched beside other ranks."""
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
