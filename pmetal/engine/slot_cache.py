"""The KV cache for attention in plain MLX: one contiguous slot for each prompt or sequence."""

from collections.abc import Collection, Hashable, Mapping

import mlx.core as mx

from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.engine.sliding_window import completion_positions, first_kept, prompt_positions
from pmetal.errors import InputError
from pmetal.models.layout import Attend, AttentionLayer
from pmetal.models.prefill import KVByLayer
from pmetal.ops.kv_format import group_size
from pmetal.ops.scoring import Scoring
from pmetal.ops.slot_attention import KV, SlotTable, Stored, slot_attention

_GROWTH = 64  # the positions that a new sequence's slot starts with


class SlotCache:
    """Has a slot for each prompt, which its sequences share, and one for each completion.

    A matrix product reads a slot where it lies, but a change of the slots' number or length copies
    them. So a freed slot is kept for the next owner, unless half are free or memory is short.
    """

    def __init__(self, layers: list[AttentionLayer], bits: int | None) -> None:
        self.layers, self._window = layers, layers[0].scoring.window
        self._prefixes, self._suffixes = _Slots(bits), _Slots(bits)
        self._dropped: dict[Prefix | Sequence, int] = {}  # positions that have left the window
        self._allowed = 0  # the most tokens that the scheduler has found room for at once

    @property
    def arrays(self) -> list[mx.array]:
        return self._prefixes.arrays + self._suffixes.arrays

    def expect(self, seqs: Collection[Sequence]) -> None:
        prefixes = {seq.prefix for seq in seqs}
        tokens = len(prefixes) * max(map(self._kept, prefixes))
        tokens += len(seqs) * max(map(self._limit, seqs))
        self._allowed = max(self._allowed, tokens)

    def add_prompts(self, prompts: Mapping[Prefix, KVByLayer]) -> None:
        self._reserve(self._prefixes, {prefix: self._kept(prefix) for prefix in prompts})
        for prefix, past in prompts.items():
            positions = mx.arange(self._kept(prefix))
            slots = mx.full(len(positions), self._prefixes.slots[prefix], mx.int32)
            for index in (layer.index for layer in self.layers if layer.has_kv):
                self._prefixes.write(index, slots, positions, *past[index])

    def attention(self, inputs: list[DecodeInput]) -> Attend:
        """Returns a pass's attention, which also stores the pass's keys and values."""
        prefixes, suffixes = self._prefixes, self._suffixes
        self._slide(inputs)
        ends = {x.seq: x.start + x.count - self._dropped.get(x.seq, 0) for x in inputs}
        self._reserve(suffixes, {seq: _room(end, self._limit(seq)) for seq, end in ends.items()})
        seqs = [item.seq for item in inputs for _ in range(item.count)]
        at = [ends[item.seq] + offset for item in inputs for offset in range(-item.count, 0)]
        prompt = SlotTable(
            [prefixes.slots[seq.prefix] for seq in seqs], [self._kept(seq.prefix) for seq in seqs]
        )
        own = SlotTable([suffixes.slots[seq] for seq in seqs], [position + 1 for position in at])
        where = mx.array(own.slots), mx.array(at)

        def attend(
            layer: AttentionLayer, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
        ) -> mx.array:
            if layer.has_kv:
                suffixes.write(layer.index, *where, k, v)
            before, written = prefixes.layers[layer.source], suffixes.layers[layer.source]
            return slot_attention(q, before, prompt, written, own, scoring)

        return attend

    def read(self, seq: Sequence, count: int) -> KVByLayer:
        """Returns a copy of the KV of the sequence's prompt, and of its first `count` tokens."""
        past = {}
        for layer in self._prefixes.layers:
            parts = [self._prefixes.read(layer, seq.prefix, self._kept(seq.prefix))]
            if count:
                parts.append(self._suffixes.read(layer, seq, count - self._dropped.get(seq, 0)))
            both = (mx.concatenate(list(x)) for x in zip(*parts, strict=True))
            past[layer] = [mx.contiguous(x[-(self._window or 0) :]) for x in both]
        return past

    def release(self, owner: Prefix | Sequence) -> None:
        (self._prefixes if isinstance(owner, Prefix) else self._suffixes).release(owner)
        self._dropped.pop(owner, None)

    def _kept(self, prefix: Prefix) -> int:
        return prompt_positions(prefix.length, self._window)

    def _limit(self, seq: Sequence) -> int:
        return completion_positions(seq.request.max_tokens, self._window)

    def _slide(self, inputs: list[DecodeInput]) -> None:
        """Moves what is still in the window to the start of its slot."""
        moves: list[tuple[int, int, int]] = []  # a slot, a new position and the old one
        for item in inputs:
            first, dropped = first_kept(item, self._window), self._dropped.get(item.seq, 0)
            if first > dropped:
                self._dropped[item.seq] = first
                slot = self._suffixes.slots[item.seq]
                moves += [(slot, at - first, at - dropped) for at in range(first, item.start)]
        if moves:
            owners, new, old = mx.array(moves).T
            for stored in self._suffixes.arrays:
                stored[owners, :, new] = stored[owners, :, old]

    def _reserve(self, slots: "_Slots", room: Mapping[Hashable, int]) -> None:
        other = self._suffixes if slots is self._prefixes else self._prefixes
        size, capacity = slots.ask(room)
        if size * capacity + other.tokens > self._allowed:
            other.resize(*other.needed)
            size, capacity = slots.needed
        slots.resize(size, capacity)
        slots.assign()


def _room(end: int, limit: int) -> int:
    """Returns the positions to reserve. They double, so copying costs O(1) for each token."""
    room = _GROWTH
    while room < end:
        room *= 2
    return max(end, min(room, limit))


class _Slots:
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

    @property
    def tokens(self) -> int:
        return self._size * self._capacity

    @property
    def needed(self) -> tuple[int, int]:
        return len(self._room), max(self._room.values(), default=0)

    def ask(self, room: Mapping[Hashable, int]) -> tuple[int, int]:
        """Notes the positions that each owner needs, and returns the size and capacity to have."""
        self._room.update(room)
        size, capacity = self.needed
        if capacity > self._capacity or not self._size // 2 < size <= self._size:
            return size, capacity
        return self._size, self._capacity

    def assign(self) -> None:
        if new_owners := [owner for owner in self._room if owner not in self.slots]:
            free = sorted(set(range(self._size)) - set(self.slots.values()))
            self.slots.update(zip(new_owners, free, strict=False))

    def release(self, owner: Hashable) -> None:
        self.slots.pop(owner, None)
        self._room.pop(owner, None)
        if not self._room:
            self.resize(0, 0)

    def write(
        self, layer: int, slots: mx.array, positions: mx.array, k: mx.array, v: mx.array
    ) -> None:
        """Stores k and v, each [tokens, kv heads, head size]."""
        group = group_size(k.shape[-1])
        if self.bits and k.shape[-1] % group:
            raise InputError(
                f"--grpo-kv-bits needs a head size that is a multiple of 32, and this model's is "
                f"{k.shape[-1]}. Drop the flag."
            )
        new = [tuple(mx.quantize(x, group, self.bits)) if self.bits else (x,) for x in (k, v)]
        if layer not in self.layers:
            self.layers[layer] = KV(self._empty(new[0]), self._empty(new[1]), self.bits, group)
        kv = self.layers[layer]
        for stored, part in zip(kv.keys + kv.values, new[0] + new[1], strict=True):
            stored[slots, :, positions] = part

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

    def resize(self, size: int, capacity: int) -> None:
        """Copies the storage if its shape changes. Slots may move."""
        if (size, capacity) == (self._size, self._capacity):
            return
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
