"""The prefix cache, which lets a conversation's next turn prefill only its new tokens."""

from collections import OrderedDict
from collections.abc import Hashable

import mlx.core as mx

from pmetal.records import ImageSource, image_key, shared_length

KVByLayer = dict[
    int, list[mx.array]
]  # by layer: keys and values, each [length, kv heads, head size]
_Key = tuple[tuple[int, ...], tuple[Hashable, ...]]  # a sequence's ids, and its images' keys


class PrefixCache:
    """Keeps finished sequences' KV by their token ids, and evicts the oldest beyond a limit.

    Images of one size have the same ids, so an entry serves only prompts that start with its own.
    """

    def __init__(self, limit_bytes: float) -> None:
        self._limit = limit_bytes
        self._entries: OrderedDict[_Key, KVByLayer] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for past in self._entries.values() for kv in past.values() for x in kv)

    def add(self, ids: tuple[int, ...], images: tuple[ImageSource, ...], past: KVByLayer) -> None:
        """Stores a sequence's KV, replacing any entry that is a prefix of it."""
        mx.async_eval(past)
        for earlier in [key for key in self._keys_for(images) if ids[: len(key[0])] == key[0]]:
            del self._entries[earlier]
        self._entries[ids, tuple(map(image_key, images))] = past
        while self.nbytes > self._limit:
            self._entries.popitem(last=False)

    def find(self, ids: tuple[int, ...], images: tuple[ImageSource, ...]) -> tuple[int, KVByLayer]:
        """Returns the length and the KV of the longest cached prefix of `ids`."""
        shared = {key: shared_length(ids, key[0]) for key in self._keys_for(images)}
        if not (length := max(shared.values(), default=0)):
            return 0, {}
        past = self._entries[max(shared, key=shared.__getitem__)]
        return length, {layer: [x[:length] for x in kv] for layer, kv in past.items()}

    def clear(self) -> None:
        self._entries.clear()

    def _keys_for(self, images: tuple[ImageSource, ...]) -> list[_Key]:
        shown = tuple(map(image_key, images))
        return [(ids, own) for ids, own in self._entries if shown[: len(own)] == own]
