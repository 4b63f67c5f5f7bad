"""The KV of finished turns, so that a conversation's next turn prefills only what is new."""

from collections import OrderedDict

import mlx.core as mx

from pmetal.records import shared_length

Past = dict[int, list[mx.array]]  # by layer: keys and values, each [length, kv heads, head size]


class PrefixCache:
    def __init__(self, limit_bytes: float) -> None:
        self._limit = limit_bytes
        self._turns: OrderedDict[tuple[int, ...], Past] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for past in self._turns.values() for kv in past.values() for x in kv)

    def keep(self, ids: tuple[int, ...], past: Past) -> None:
        mx.async_eval(past)
        for earlier in [other for other in self._turns if ids[: len(other)] == other]:
            del self._turns[earlier]
        self._turns[ids] = past
        while self.nbytes > self._limit:
            self._turns.popitem(last=False)

    def find(self, ids: tuple[int, ...]) -> tuple[int, Past]:
        """The longest beginning of `ids` that is known, and its KV."""
        shared = {other: shared_length(ids, other) for other in self._turns}
        if not (length := max(shared.values(), default=0)):
            return 0, {}
        past = self._turns[max(shared, key=shared.__getitem__)]
        return length, {layer: [x[:length] for x in kv] for layer, kv in past.items()}

    def clear(self) -> None:
        self._turns.clear()
