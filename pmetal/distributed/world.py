"""The collective operations that training uses: sum, broadcast and gather."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from pmetal.distributed.heartbeat import Exchange, Kind, RankLost, connect
from pmetal.errors import InputError, Interrupted, PmetalError, RunError
from pmetal.models.tensors import Tensors

T = TypeVar("T")

_BUCKET = 2**24  # elements copied at once, which limits the memory that a sum takes
_ERRORS = {kind.exit_status: kind for kind in (InputError, RunError, Interrupted)}


class World:
    """The ranks of one run. All of them must call the same operations in the same order.

    With a single rank, each operation returns its input.
    """

    def __init__(self) -> None:
        self._heartbeat = connect()
        self.rank = self._heartbeat.rank if self._heartbeat else 0
        self.size = self._heartbeat.size if self._heartbeat else 1
        self._failure: PmetalError | None = None  # set once the ranks are out of step

    def owns(self, number: int) -> bool:
        """Whether this rank handles the item of this number, when items go round-robin."""
        return number % self.size == self.rank

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Returns this rank's contiguous slice of `items`."""
        start, end = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def sum(self, tensors: Tensors) -> Tensors:
        """Sums float32 tensors over all ranks."""
        if self.size == 1:
            return tensors
        mx.eval(tensors)
        totals = {}
        for names in _buckets(tensors):
            flat = np.concatenate([np.asarray(tensors[name]).ravel() for name in names])
            self._exchange(Kind.SUM, flat)
            parts = np.split(flat, np.cumsum([tensors[name].size for name in names])[:-1])
            for name, part in zip(names, parts, strict=True):
                totals[name] = mx.array(part.reshape(tensors[name].shape))
        return {name: totals[name] for name in tensors}

    def broadcast(self, tensors: Tensors) -> Tensors:
        """Returns rank 0's tensors on every rank."""
        shapes = self.gather({name: x.shape for name, x in tensors.items()})[0]
        if self.rank:
            tensors = {name: mx.zeros(shape) for name, shape in shapes.items()}
        return self.sum({name: x.astype(mx.float32) for name, x in tensors.items()})

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, in rank order. The value must be JSON-serialisable."""
        if self.size == 1:
            return [value]
        return [json.loads(part) for part in self._exchange(Kind.GATHER, _encode(value)).parts]

    def is_lost(self) -> bool:
        return bool(self._heartbeat and self._heartbeat.loss())

    def fail(self, error: BaseException) -> BaseException:
        """Makes the other ranks raise `error` at their next exchange. Returns the error to report.

        If all ranks fail with the same error, they stay in step and can gather a last checkpoint.
        """
        if self._heartbeat is None or self._failure:
            return error
        text = str(error) if isinstance(error, PmetalError) else repr(error)
        report = _encode([getattr(error, "exit_status", RunError.exit_status), text])
        try:
            exchange = self._heartbeat.exchange(Kind.FAIL, report)
        except RankLost as lost:
            return lost
        if set(exchange.kinds) != {Kind.FAIL} or len(set(exchange.parts)) > 1:
            self._failure = _first_error(exchange)
        return error

    def _exchange(self, kind: Kind, data: np.ndarray) -> Exchange:
        assert self._heartbeat
        if self._failure is None:
            exchange = self._heartbeat.exchange(kind, data)
            if set(exchange.kinds) == {kind} and exchange.parts:
                return exchange
            self._failure = _first_error(exchange)
        raise self._failure


def _first_error(exchange: Exchange) -> PmetalError:
    if Kind.FAIL in exchange.kinds:
        rank = exchange.kinds.index(Kind.FAIL)
        status, text = json.loads(exchange.parts[rank])
        return _ERRORS[status](f"Rank {rank}: {text}")
    if Kind.LEAVE in exchange.kinds:
        return RunError(f"Rank {exchange.kinds.index(Kind.LEAVE)} has ended before the others.")
    return RunError("The ranks are out of step. Start the same command on each.")


def _encode(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)


def _buckets(tensors: Tensors) -> Iterator[list[str]]:
    names, size = [], 0
    for name in sorted(tensors):
        names.append(name)
        size += tensors[name].size
        if size >= _BUCKET:
            yield names
            names, size = [], 0
    if names:
        yield names
