"""Decode attention over a shared prompt (the prefix) and a sequence's own tokens (the suffix)."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from pmetal.ops import dispatch, metal
from pmetal.ops.check import Kernel

_THREADS = 256  # as in attention.metal
_MOST_HEADS = 4  # query heads that one threadgroup holds in registers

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
    def array(self) -> mx.array:
        """[queries, 2] int32: slot and length."""
        return mx.array(list(zip(self.slots, self.lengths, strict=True)), mx.int32)

    @cached_property
    def grid(self) -> "_Grid":
        return _Grid(self.slots)


def decode_attention(
    queries: mx.array,
    prefix: KV,
    prefix_table: SlotTable,
    suffix: KV,
    suffix_table: SlotTable,
    scale: float,
    window: int | None = None,
) -> mx.array:
    """Computes attention for queries [n, heads, head size]. The result has their shape and type.

    A query attends to the first `length` positions of its prefix slot, and then to the first
    `length` of its suffix slot, which end with its own position. With a `window` it attends only to
    the last `window` of those. Both lengths are at least 1. Values beyond them are ignored, but
    must be finite.

    Pass whole KV buffers, because MLX would copy a slice before the kernel reads it.
    """
    if unsupported := _unsupported(queries, prefix, suffix):
        dispatch.decline("attention", unsupported)
    function = (
        fallback if unsupported else dispatch.choose(KERNEL, _variant_for(queries, prefix, suffix))
    )
    return function(queries, prefix, prefix_table, suffix, suffix_table, scale, window)


def variant(
    dtype: mx.Dtype,
    size: int,
    repeats: int,
    bits: tuple[int, int] = (0, 0),
    groups: tuple[int, int] = (0, 0),
) -> metal.Variant:
    """`repeats` query heads share a KV head. Pairs are (prefix, suffix); 0 means unquantised."""
    return metal.Variant.of(
        "attention",
        T=dtype,
        SIZE=size,
        REPEATS=repeats,
        PREFIX_BITS=bits[0],
        PREFIX_GROUP=groups[0],
        SUFFIX_BITS=bits[1],
        SUFFIX_GROUP=groups[1],
    )


def fused(
    queries: mx.array,
    prefix: KV,
    prefix_table: SlotTable,
    suffix: KV,
    suffix_table: SlotTable,
    scale: float,
    window: int | None,
) -> mx.array:
    count, heads, _ = queries.shape
    kv_heads = prefix.keys[0].shape[1]
    inputs = {
        "queries": queries,
        "scale": mx.array(scale, mx.float32),
        "window": mx.array(window or 0, mx.uint32),
    }
    for part, kv, table in (("prefix", prefix, prefix_table), ("suffix", suffix, suffix_table)):
        inputs[f"{part}_table"] = table.array
        for name, stored in ((f"{part}_keys", kv.keys), (f"{part}_values", kv.values)):
            # Unquantised KV has no scales or biases, but every buffer must be bound to something.
            names = (name, f"{name}_scales", f"{name}_biases")
            inputs.update(zip(names, stored if kv.bits else stored * 3, strict=True))
    return metal.launch(
        _variant_for(queries, prefix, suffix),
        inputs,
        outputs={"mixed": (queries.shape, queries.dtype)},
        threads=_THREADS,
        groups=(count, kv_heads * math.ceil(heads / kv_heads / _MOST_HEADS)),
    )[0]


def _variant_for(queries: mx.array, prefix: KV, suffix: KV) -> metal.Variant:
    _, heads, size = queries.shape
    bits = (prefix.bits or 0, suffix.bits or 0)
    groups = (prefix.group_size if prefix.bits else 0, suffix.group_size if suffix.bits else 0)
    return variant(queries.dtype, size, heads // prefix.keys[0].shape[1], bits, groups)


def _unsupported(queries: mx.array, prefix: KV, suffix: KV) -> str | None:
    size = queries.shape[-1]
    if size % 8 or not 32 <= size <= _THREADS:
        return f"a head size of {size}"
    for kv in (prefix, suffix):
        if kv.bits not in (None, 0, 2, 4, 8):
            return f"{kv.bits}-bit KV"
        if kv.keys[0].shape != kv.values[0].shape:
            return "keys and values of different sizes"
        if not kv.keys[-1].dtype == kv.values[-1].dtype == queries.dtype:
            return "queries and KV of different types"
    return None


def fallback(
    queries: mx.array,
    prefix: KV,
    prefix_table: SlotTable,
    suffix: KV,
    suffix_table: SlotTable,
    scale: float,
    window: int | None,
) -> mx.array:
    count, heads, size = queries.shape
    by_kv_head = (queries * scale).reshape(count, prefix.keys[0].shape[1], -1, size)
    scores = mx.concatenate(
        [
            _product(by_kv_head, prefix, prefix_table, with_keys=True),
            _product(by_kv_head, suffix, suffix_table, with_keys=True),
        ],
        axis=-1,
    )
    if (visible := _visible(prefix_table, suffix_table, window)) is not None:
        scores = mx.where(visible, scores, -mx.inf)
    weights = mx.softmax(scores, axis=-1, precise=True)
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
    """Returns the mask [queries, 1, 1, longest prefix + longest suffix], if one is needed."""
    key = (window or 0, *prefix.lengths)
    if key not in suffix._masks:
        before, own = np.array(prefix.lengths)[:, None], np.array(suffix.lengths)[:, None]
        first = before + own - window if window else 0
        p, s = np.arange(before.max()), np.arange(own.max())
        seen = np.hstack([(p < before) & (p >= first), (s < own) & (before + s >= first)])
        suffix._masks[key] = None if seen.all() else mx.array(seen[:, None, None])
    return suffix._masks[key]


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random = np.random.default_rng(0)
    size, kv_heads, capacity = template["SIZE"], *((4, 256) if full_size else (2, 150))

    def normal(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(template["T"])

    def part(name: str, slots: list[int]) -> tuple[KV, SlotTable]:
        bits, group = template[f"{name}_BITS"], template[f"{name}_GROUP"]
        plain = [normal(max(slots) + 1, kv_heads, capacity, size) for _ in range(2)]
        keys, values = (tuple(mx.quantize(x, group, bits)) if bits else (x,) for x in plain)
        lengths = random.integers(capacity // 2 if full_size else 1, capacity + 1, len(slots))
        return KV(keys, values, bits or None, group), SlotTable(slots, lengths.tolist())

    return [
        normal(rows, kv_heads * template["REPEATS"], size),
        *part("PREFIX", [row // 8 for row in range(rows)]),
        *part("SUFFIX", list(range(rows))),
        size**-0.5,
        None if full_size or rows == 1 else 100,
    ]


_VARIANTS = [
    variant(mx.bfloat16, 128, 2),
    variant(mx.bfloat16, 256, 4),
    variant(mx.float16, 80, 1),
    variant(mx.float32, 64, 3),
    variant(mx.bfloat16, 128, 2, (8, 8), (64, 64)),
    variant(mx.bfloat16, 64, 7, (4, 4), (64, 64)),
    variant(mx.float16, 32, 8, (2, 2), (32, 32)),
]
KERNEL = Kernel(fused, fallback, _random_arguments, _VARIANTS)
