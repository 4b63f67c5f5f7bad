"""The KV cache: one contiguous slot for each prompt or sequence, optionally quantised."""

from collections.abc import Hashable, Mapping

import mlx.core as mx

from pmetal.errors import InputError
from pmetal.ops.attention import KV, Stored


class KVCache:
    """Holds each layer's keys and values as [slots, kv heads, capacity, ...], written in place.

    A slot's owner is a prompt or a sequence. The callers track lengths on the host, so discarding a
    rejected draft token changes no tensor.
    """

    def __init__(self, bits: int | None) -> None:
        self.bits = bits
        self.layers: dict[int, KV] = {}
        self.slots: dict[Hashable, int] = {}
        self._room: dict[Hashable, int] = {}
        self._size = self._capacity = 0

    @property
    def arrays(self) -> list[mx.array]:
        return [part for kv in self.layers.values() for part in kv.keys + kv.values]

    def reserve(self, room: Mapping[Hashable, int]) -> None:
        """Gives each owner a slot of at least this many positions. Other slots may move."""
        self._room.update(room)
        new_owners = [owner for owner in room if owner not in self.slots]
        if new_owners or max(room.values()) > self._capacity or len(self._room) <= self._size // 2:
            self.fit()
        if new_owners:
            free = sorted(set(range(self._size)) - set(self.slots.values()))
            self.slots.update(zip(new_owners, free, strict=False))

    def fit(self) -> None:
        """Resizes the storage to exactly what is reserved. A change of size copies it."""
        shape = len(self._room), max(self._room.values(), default=0)
        if shape != (self._size, self._capacity):
            self._resize(*shape)

    def release(self, owner: Hashable) -> None:
        self.slots.pop(owner, None)
        self._room.pop(owner, None)
        if not self._room:
            self.fit()

    def write(
        self, layer: int, slots: mx.array, positions: mx.array, k: mx.array, v: mx.array
    ) -> KV:
        """Stores k and v, [tokens, kv heads, head size], and returns the whole layer."""
        group_size = 64 if k.shape[-1] % 64 == 0 else 32
        if self.bits and k.shape[-1] % group_size:
            raise InputError(
                f"--grpo-kv-bits needs a head size that is a multiple of 32, and this model's is "
                f"{k.shape[-1]}. Drop the flag."
            )
        new = [tuple(mx.quantize(x, group_size, self.bits)) if self.bits else (x,) for x in (k, v)]
        if layer not in self.layers:
            self.layers[layer] = KV(self._empty(new[0]), self._empty(new[1]), self.bits, group_size)
        kv = self.layers[layer]
        for stored, part in zip(kv.keys + kv.values, new[0] + new[1], strict=True):
            stored[slots, :, positions] = part
        return kv

    def read(self, layer: int, owner: Hashable, length: int) -> list[mx.array]:
        """Returns an owner's keys and values, dequantised, each [length, kv heads, head size]."""
        kv = self.layers[layer]
        both = [[x[self.slots[owner], :, :length] for x in parts] for parts in (kv.keys, kv.values)]
        plain = [
            mx.dequantize(x[0], x[1], x[2], kv.group_size, kv.bits) if kv.bits else x[0]
            for x in both
        ]
        return [x.swapaxes(0, 1) for x in plain]

    def _empty(self, like: Stored) -> Stored:
        return tuple(
            mx.zeros((self._size, x.shape[1], self._capacity, x.shape[2]), x.dtype) for x in like
        )

    def _resize(self, size: int, capacity: int) -> None:
        kept, length = list(self.slots.values()), min(capacity, self._capacity)
        in_place = kept == list(range(self._size))

        def moved(stored: Stored) -> Stored:
            padding = [(0, size - len(kept)), (0, 0), (0, capacity - length), (0, 0)]
            slots = slice(None) if in_place else mx.array(kept)
            return tuple(mx.pad(x[:, :, :length][slots], padding) for x in stored)

        for layer, kv in list(self.layers.items()):
            if kept:
                self.layers[layer] = kv._replace(keys=moved(kv.keys), values=moved(kv.values))
            else:
                del self.layers[layer]
        self.slots = {owner: slot for slot, owner in enumerate(self.slots)}
        self._size, self._capacity = size, capacity
