"""A decoder for the plain route: mlx-lm's own cache, and one call of the model for each row."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from pmetal.models.plain import PlainNetwork
from pmetal.rollout.rows import Feed, Prefix, Row


class PlainDecoder:
    """Has the methods of `Decoder`."""

    def __init__(self, network: PlainNetwork) -> None:
        self.network = network
        self._caches: dict[Prefix | Row, list[Any]] = {}
        self._logits: dict[Prefix, mx.array] = {}

    @property
    def arrays(self) -> list[mx.array]:
        states = [layer.state for cache in self._caches.values() for layer in cache]
        return [x for x in dict(tree_flatten(states)).values() if isinstance(x, mx.array)]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def begin(self, prefix: Prefix) -> int:
        return prefix.filled

    def prefill(self, chunks: Sequence[tuple[Prefix, int]]) -> None:
        for prefix, count in chunks:
            cache = self._caches.setdefault(prefix, self.network.make_cache())
            ids = mx.array([prefix.prompt.ids[prefix.filled : prefix.filled + count]])
            self._logits[prefix] = mx.contiguous(self.network.model(ids, cache=cache)[0, -1])
            mx.eval(self._logits[prefix], self.arrays)

    def first_logits(self, prefix: Prefix) -> mx.array:
        return self._logits[prefix]

    def decode(self, feeds: Sequence[Feed], ids: mx.array) -> mx.array:
        logits = []
        for feed, token in zip(feeds, ids, strict=True):
            if feed.row not in self._caches:
                self._caches[feed.row] = copy.deepcopy(self._caches[feed.row.prefix])
            logits.append(self.network.model(token[None, None], cache=self._caches[feed.row])[0])
        return mx.concatenate(logits)

    def release(self, row: Row) -> None:
        self._caches.pop(row, None)
        if not row.prefix.rows:
            self._caches.pop(row.prefix, None)
            self._logits.pop(row.prefix, None)

    def forget(self) -> None:
        """Nothing here outlives its rows."""
