"""A runner for the plain route: mlx-lm's own cache, and one call of the model for each seq."""

import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from pmetal.engine.sequence import Feed, Prefix, Sequence
from pmetal.models.unbatched import UnbatchedModel


class UnbatchedRunner:
    """Has the methods of `ModelRunner`."""

    def __init__(self, network: UnbatchedModel) -> None:
        self.network = network
        self._caches: dict[Prefix | Sequence, list[Any]] = {}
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

    def prefill(self, chunks: list[tuple[Prefix, int]]) -> None:
        for prefix, count in chunks:
            cache = self._caches.setdefault(prefix, self.network.make_cache())
            ids = mx.array([prefix.prompt.ids[prefix.filled : prefix.filled + count]])
            self._logits[prefix] = mx.contiguous(self.network.model(ids, cache=cache)[0, -1])
            mx.eval(self._logits[prefix], self.arrays)

    def first_logits(self, prefix: Prefix) -> mx.array:
        return self._logits[prefix]

    def decode(self, feeds: list[Feed], ids: mx.array) -> mx.array:
        logits = []
        for feed, token in zip(feeds, ids, strict=True):
            if feed.seq not in self._caches:
                self._caches[feed.seq] = copy.deepcopy(self._caches[feed.seq.prefix])
            logits.append(self.network.model(token[None, None], cache=self._caches[feed.seq])[0])
        return mx.concatenate(logits)

    def release(self, seq: Sequence) -> None:
        self._caches.pop(seq, None)
        if not seq.prefix.seqs:
            self._caches.pop(seq.prefix, None)
            self._logits.pop(seq.prefix, None)

    def forget(self) -> None:
        """Nothing here outlives its seqs."""
