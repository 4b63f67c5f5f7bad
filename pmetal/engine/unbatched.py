"""The model runner for the unbatched path, which serves families that pmetal cannot batch."""

import copy
from collections.abc import Collection
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.models.unbatched import UnbatchedModel


class UnbatchedRunner:
    """Implements `ModelRunner`'s methods with mlx-lm's cache, and one model call per sequence."""

    traces = 0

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

    def expect(self, seqs: Collection[Sequence]) -> None:
        """Does nothing, because mlx-lm's cache sizes itself."""

    def rows(self, tokens: int) -> int:
        return tokens

    def begin(self, prefix: Prefix) -> int:
        return prefix.num_computed

    def prefill(self, chunks: list[tuple[Prefix, int]]) -> None:
        for prefix, count in chunks:
            cache = self._caches.setdefault(prefix, self.network.make_cache())
            ids = mx.array([prefix.prompt.ids[prefix.num_computed : prefix.num_computed + count]])
            self._logits[prefix] = mx.contiguous(self.network.model(ids, cache=cache)[0, -1])
            mx.eval(self._logits[prefix], self.arrays)

    def first_logits(self, prefix: Prefix) -> mx.array:
        return self._logits[prefix]

    def decode(self, inputs: list[DecodeInput], ids: mx.array) -> mx.array:
        logits = []
        for item, token in zip(inputs, ids, strict=True):
            if item.seq not in self._caches:
                self._caches[item.seq] = copy.deepcopy(self._caches[item.seq.prefix])
            logits.append(self.network.model(token[None, None], cache=self._caches[item.seq])[0])
        mx.async_eval(logits, self.arrays)
        return mx.concatenate(logits)

    def release(self, seq: Sequence) -> None:
        self._caches.pop(seq, None)
        if not seq.prefix.seqs:
            self._caches.pop(seq.prefix, None)
            self._logits.pop(seq.prefix, None)

    def reset_prefix_cache(self) -> None:
        """Does nothing, because this runner has no prefix cache."""
