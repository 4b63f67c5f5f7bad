"""The model runner for the fallback path, which serves the models that cannot be packed."""

import copy
from collections.abc import Collection

import mlx.core as mx
from mlx.utils import tree_flatten

from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.models.fallback import Caches, FallbackModel, regrouped


class FallbackRunner:
    """Implements `ModelRunner`'s methods with mlx-lm's caches. A sequence copies its prompt's."""

    traces = 0

    def __init__(self, network: FallbackModel) -> None:
        self.network = network
        self._caches: dict[Prefix | Sequence, Caches] = {}  # of those that run alone
        self._batch: Caches = []
        self._rows: list[Sequence] = []  # the batch's
        self._logits: dict[Prefix, mx.array] = {}

    @property
    def arrays(self) -> list[mx.array]:
        states = [layer.state for cache in (self._batch, *self._caches.values()) for layer in cache]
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
            cache = self._caches.setdefault(prefix, self.network.make_caches())
            ids = mx.array([prefix.prompt.ids[prefix.num_computed : prefix.num_computed + count]])
            self._logits[prefix] = mx.contiguous(self.network.model(ids, cache=cache)[0, -1])
            mx.eval(self._logits[prefix], self.arrays)

    def first_logits(self, prefix: Prefix) -> mx.array:
        return self._logits[prefix]

    def decode(self, inputs: list[DecodeInput], ids: mx.array) -> mx.array:
        seqs, model = [item.seq for item in inputs], self.network.model
        if self.network.is_batched:
            logits = model(ids[:, None], cache=self._batch_of(seqs))[:, 0]
        else:
            pairs = zip(seqs, ids[:, None, None], strict=True)
            logits = mx.concatenate([model(x, cache=self._own(seq))[0] for seq, x in pairs])
        mx.async_eval(logits, self.arrays)
        return logits

    def release(self, seq: Sequence) -> None:
        self._caches.pop(seq, None)
        if all(row.finish for row in self._rows):
            self._batch, self._rows = [], []
        if not seq.prefix.seqs:
            self._caches.pop(seq.prefix, None)
            self._logits.pop(seq.prefix, None)

    def reset_prefix_cache(self) -> None:
        """Does nothing, because this runner has no prefix cache."""

    def _own(self, seq: Sequence) -> Caches:
        if seq not in self._caches:
            self._caches[seq] = copy.deepcopy(self._caches[seq.prefix])
        return self._caches[seq]

    def _batch_of(self, seqs: list[Sequence]) -> Caches:
        """The engine keeps running sequences in order, and leaves one out only as it finishes."""
        if seqs != self._rows:
            staying = [self._rows.index(seq) for seq in seqs if seq in self._rows]
            joining = [self._caches[seq.prefix] for seq in seqs[len(staying) :]]
            self._batch, self._rows = regrouped(self._batch, staying, joining), seqs
        return self._batch
