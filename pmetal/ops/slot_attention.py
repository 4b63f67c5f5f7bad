"""Decode attention in plain MLX, over KV that has one contiguous slot for each owner."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from pmetal.ops.scoring import Scoring

# [slots, kv heads, capacity, head size], or the three arrays that `mx.quantize` makes of that.
Stored = tuple[mx.array, ...]


class KV(NamedTuple):
    """One layer's keys and values. `bits` is None if they are not quantised."""

    keys: Stored
    values: Stored
    bits: int | None = None
    group_size: int = 64


@dataclass(frozen=True)
class SlotTable:
    """The KV slot and the length that each query attends to. All layers of a pass share it."""

    slots: list[int]
    lengths: list[int]
    _masks: dict[tuple[int, ...], mx.array | None] = field(default_factory=dict, compare=False)

    @cached_property
    def grid(self) -> "_Grid":
        return _Grid(self.slots)


def slot_attention(
    queries: mx.array,
    prefix: KV,
    prefix_table: SlotTable,
    suffix: KV,
    suffix_table: SlotTable,
    scoring: Scoring,
) -> mx.array:
    """Computes attention for queries [n, heads, head size]. The result has their shape and type.

    A query attends to the first `length` positions of its prefix slot, and then to the first
    `length` of its suffix slot, which end with its own position. With a window it attends only to
    the last of those. Both lengths are at least 1. Values beyond them are ignored, but
    must be finite.
    """
    count, heads, size = queries.shape
    by_kv_head = (queries * scoring.scale).reshape(count, prefix.keys[0].shape[1], -1, size)
    scores = mx.concatenate(
        [
            _product(by_kv_head, prefix, prefix_table, with_keys=True),
            _product(by_kv_head, suffix, suffix_table, with_keys=True),
        ],
        axis=-1,
    )
    visible = _visible(prefix_table, suffix_table, scoring.window)
    weights = scoring.weights(scores[:, :, :, None], visible).squeeze(3)
    on_prefix, on_suffix = mx.split(weights, [max(prefix_table.lengths)], axis=-1)
    mixed = _product(on_prefix, prefix, prefix_table, with_keys=False)
    mixed += _product(on_suffix, suffix, suffix_table, with_keys=False)
    return mixed.reshape(count, heads, -1).astype(queries.dtype)


class _Grid:
    """Arranges queries as [slots, most queries of a slot], so that a slot needs one matmul."""

    def __init__(self, slots: list[int]) -> None:
        readers: list[list[int]] = [[] for _ in range(max(slots) + 1)]
        for query, slot in enumerate(slots):
            readers[slot].append(query)
        self.slots, self.width = len(readers), max(map(len, readers))
        source = [query for row in readers for query in row + [0] * (self.width - len(row))]
        place = [slot * self.width + readers[slot].index(query) for query, slot in enumerate(slots)]
        self._in_order = source == list(range(len(slots)))
        self._source, self._place = mx.array(source), mx.array(place)

    def spread(self, x: mx.array) -> mx.array:
        """[queries, kv heads, repeats, n] -> [slots, kv heads, width * repeats, n]"""
        x = x if self._in_order else x[self._source]
        if self.width == 1:
            return x
        return mx.unflatten(x, 0, (self.slots, self.width)).swapaxes(1, 2).flatten(2, 3)

    def collect(self, x: mx.array) -> mx.array:
        if self.width > 1:
            x = mx.unflatten(x, 2, (self.width, -1)).swapaxes(1, 2).flatten(0, 1)
        return x if self._in_order else x[self._place]


def _product(x: mx.array, kv: KV, table: SlotTable, with_keys: bool) -> mx.array:
    grid, longest = table.grid, max(table.lengths)
    stored = [part[: grid.slots, :, :longest] for part in (kv.keys if with_keys else kv.values)]
    x = grid.spread(x)
    if kv.bits:
        words, scales, biases = stored
        product = mx.quantized_matmul(x, words, scales, biases, with_keys, kv.group_size, kv.bits)
    else:
        product = x @ (stored[0].swapaxes(-1, -2) if with_keys else stored[0])
    return grid.collect(product)


def _visible(prefix: SlotTable, suffix: SlotTable, window: int | None) -> mx.array | None:
    """Returns the mask [queries, 1, 1, 1, longest prefix + longest suffix], if one is needed."""
    key = (window or 0, *prefix.lengths)
    if key not in suffix._masks:
        before, own = np.array(prefix.lengths)[:, None], np.array(suffix.lengths)[:, None]
        first = before + own - window if window else 0
        p, s = np.arange(before.max()), np.arange(own.max())
        seen = np.hstack([(p < before) & (p >= first), (s < own) & (before + s >= first)])
        suffix._masks[key] = None if seen.all() else mx.array(seen[:, None, None, None])
    return suffix._masks[key]
