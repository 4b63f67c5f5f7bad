"""The machines of one run. With one machine, every exchange returns what it was given."""

import json
import os
from collections.abc import Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from pmetal.models.tensors import Tensors

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        launched = any(name in os.environ for name in ("MLX_RANK", "OMPI_COMM_WORLD_RANK"))
        self._group = mx.distributed.init(strict=True) if launched else None
        self.rank = self._group.rank() if self._group else 0
        self.size = self._group.size() if self._group else 1

    def owns(self, number: int) -> bool:
        return number % self.size == self.rank

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's contiguous part."""
        start, end = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def sum(self, tensors: Tensors) -> Tensors:
        if self.size == 1:
            return tensors
        flat = mx.concatenate([x.flatten() for x in tensors.values()])
        total = mx.distributed.all_sum(flat, stream=mx.cpu)
        parts = mx.split(total, np.cumsum([x.size for x in tensors.values()])[:-1].tolist())
        return {
            n: part.reshape(x.shape) for (n, x), part in zip(tensors.items(), parts, strict=True)
        }

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value."""
        if self.size == 1:
            return [value]
        return [json.loads(part) for part in self.gather_bytes(json.dumps(value).encode())]

    def gather_bytes(self, content: bytes) -> list[bytes]:
        if self.size == 1:
            return [content]
        sizes = np.array(mx.distributed.all_gather(mx.array([len(content)]), stream=mx.cpu))
        padded = mx.array(np.frombuffer(content.ljust(max(1, sizes.max())), np.uint8))
        rows = np.array(mx.distributed.all_gather(padded[None], stream=mx.cpu))
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
