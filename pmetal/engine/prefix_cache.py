"""The prefix cache, which lets a conversation's next turn prefill only its new tokens."""

from collections import OrderedDict

import mlx.core as mx

from pmetal.records import shared_length

KVByLayer = dict[
    int, list[mx.array]
]  # by layer: keys and values, each [length, kv heads, head size]


class PrefixCache:
    """Keeps finished sequences' KV by their token ids, and evicts the oldest beyond a limit."""

    def __init__(self, limit_bytes: float) -> None:
        self._limit = limit_bytes
        self._entries: OrderedDict[tuple[int, ...], KVByLayer] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for past in self._entries.values() for kv in past.values() for x in kv)

    def add(self, ids: tuple[int, ...], past: KVByLayer) -> None:
        """Stores a sequence's KV, replacing any entry that is a prefix of it."""
        mx.async_eval(past)
        for earlier in [other for other in self._entries if ids[: len(other)] == other]:
            del self._entries[earlier]
        self._entries[ids] = past
        while self.nbytes > self._limit:
            self._entries.popitem(last=False)

    def find(self, ids: tuple[int, ...]) -> tuple[int, KVByLayer]:
        """Returns the length and the KV of the longest cached prefix of `ids`."""
        shared = {other: shared_length(ids, other) for other in self._entries}
        if not (length := max(shared.values(), default=0)):
            return 0, {}
        past = self._entries[max(shared, key=shared.__getitem__)]
        return length, {layer: [x[:length] for x in kv] for layer, kv in past.items()}

    def clear(self) -> None:
        self._entries.clear()
