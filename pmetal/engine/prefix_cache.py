"""The prefix cache, which lets a conversation's next turn prefill only its new tokens."""

from collections import OrderedDict
from collections.abc import Hashable

import mlx.core as mx

from pmetal.models.prefill import Past
from pmetal.records import ImageSource, image_key, shared_length

_Key = tuple[tuple[int, ...], tuple[Hashable, ...]]  # a sequence's ids, and its images' keys


class PrefixCache:
    """Keeps finished sequences' KV by their token ids, and evicts the oldest beyond a limit.

    Images of one size have the same ids, so an entry serves only prompts that start with its own.
    """

    def __init__(self, limit_bytes: float) -> None:
        self.limit = limit_bytes
        self._entries: OrderedDict[_Key, Past] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for past in self._entries.values() for x in past.arrays)

    def add(self, ids: tuple[int, ...], images: tuple[ImageSource, ...], past: Past) -> None:
        """Stores a sequence's KV, replacing any entry that is a prefix of it."""
        mx.async_eval(past.arrays)
        for earlier in [key for key in self._keys_for(images) if ids[: len(key[0])] == key[0]]:
            del self._entries[earlier]
        self._entries[ids, tuple(map(image_key, images))] = past
        while self.nbytes > self.limit:
            self._entries.popitem(last=False)

    def find(self, ids: tuple[int, ...], images: tuple[ImageSource, ...]) -> Past:
        """Returns the longest prefix of `ids` that an entry can give."""
        shared = {key: shared_length(ids, key[0]) for key in self._keys_for(images)}
        longest_first = sorted(filter(shared.get, shared), key=shared.__getitem__, reverse=True)
        pasts = (self._entries[key].up_to(shared[key]) for key in longest_first)
        return next(filter(None, pasts), Past())

    def clear(self) -> None:
        self._entries.clear()

    def _keys_for(self, images: tuple[ImageSource, ...]) -> list[_Key]:
        shown = tuple(map(image_key, images))
        return [(ids, own) for ids, own in self._entries if shown[: len(own)] == own]
