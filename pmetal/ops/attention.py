"""Decode attention over a paged KV cache, in which a group's sequences share their prompt."""

import itertools
import math
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import dispatch, kv_format, metal
from pmetal.ops.check import Kernel
from pmetal.ops.kv_format import KVFormat
from pmetal.ops.scoring import Scoring

# These four are as in attention.metal.
PAGE = 32  # tokens
MOST_SEGMENTS = 8
_SIMDS = 8  # SIMD groups in a threadgroup
_MOST_HEADS = 4  # query heads that one SIMD group holds in registers; half as many above 256

_BUSY_SIMDS = 1024  # about as many SIMD groups as the 40 cores of a Max chip run at once
_FEWEST_SPLITS = 4  # in a full batch, so that the longest sequence does not finish alone


def has_kernel(stored: KVFormat, repeats: int, scoring: Scoring) -> bool:
    """Says whether `paged_attention` can run. `repeats` query heads share a KV head."""
    unit = 32 if stored.bits or stored.size > 256 else 8
    if stored.size % unit or not 32 <= stored.size <= 512:
        dispatch.decline("attention", f"a head size of {stored.size}")
    elif stored.bits not in (0, 2, 4, 8):
        dispatch.decline("attention", f"{stored.bits}-bit KV")
    else:
        return dispatch.choose(KERNEL, variant(stored, repeats, scoring)) is KERNEL.fused
    return False


def variant(stored: KVFormat, repeats: int, scoring: Scoring | None = None) -> metal.Variant:
    _, _, cap, sinks = scoring or Scoring(1.0)
    options = {"REPEATS": repeats, "CAPPED": cap is not None, "SINKS": sinks is not None}
    return metal.Variant.of("attention", **stored.template, **options)


def paged_attention(
    queries: mx.array,
    segments: list[mx.array],
    table: mx.array,
    stored: KVFormat,
    scoring: Scoring,
) -> mx.array:
    """Computes attention for queries [n, heads, head size]. The result has their shape and type.

    `segments` hold records, and their pages are numbered end to end. A query's row of `table`
    (int32) has the lengths of its prompt and of its completion so far, each at least 1. Then come
    the prompt's pages and the completion's.
    """
    count, heads, size = queries.shape
    kv_heads = segments[0].shape[2]
    tiles = kv_heads * math.ceil(heads / kv_heads / (_MOST_HEADS // math.ceil(size / 256)))
    splits = max(_FEWEST_SPLITS, min(_BUSY_SIMDS // (count * tiles), table.shape[1] // 2))
    spare = MOST_SEGMENTS - len(segments)  # every buffer must be bound to something
    starts = [0, *itertools.accumulate(len(segment) // PAGE for segment in segments[:-1])]
    kernel = variant(stored, heads // kv_heads, scoring)
    sums, weights = metal.launch(
        kernel,
        inputs={
            "queries": queries,
            "table": table,
            "scale": mx.array(scoring.scale, mx.float32),
            "cap": mx.array(scoring.cap or 0, mx.float32),
            "window": mx.array(scoring.window or 0, mx.uint32),
            "splits": mx.array(splits, mx.uint32),
            "starts": mx.array(starts + [2**32 - 1] * spare, mx.uint32),
            **{f"pool{n}": x for n, x in enumerate(segments + segments[:1] * spare)},
        },
        outputs={
            "sums": ((count, heads, splits, size), mx.float32),
            "weights": ((count, heads, splits, 2), mx.float32),
        },
        threads=32 * _SIMDS,
        groups=(math.ceil(count * splits / _SIMDS), tiles),
    )
    sinks = mx.array([0], queries.dtype) if scoring.sinks is None else scoring.sinks
    return metal.launch(
        kernel,
        inputs={"sums": sums, "weights": weights, "sinks": sinks.astype(queries.dtype)},
        outputs={"mixed": (queries.shape, queries.dtype)},
        threads=32 * math.ceil(size / 32),
        groups=(count * heads, 1),
        body="merge",
    )[0]


def fallback(
    queries: mx.array,
    segments: list[mx.array],
    table: mx.array,
    stored: KVFormat,
    scoring: Scoring,
) -> mx.array:
    """Copies each query's pages. It checks the kernel; without one, `slot_attention` is faster."""
    before, own, pages = mx.split(table, [1, 2], axis=1)
    records = mx.unflatten(mx.concatenate(segments), 0, (-1, PAGE))[pages].flatten(1, 2)
    keys, values = stored.unpack(records).astype(queries.dtype).transpose(2, 0, 3, 1, 4)
    index, gap = mx.arange(keys.shape[2]), -before % PAGE
    position = mx.where(index < before, index, index - gap)
    visible = ((index < before) | (position >= before)) & (position < before + own)
    if scoring.window:
        visible &= position >= before + own - scoring.window
    by_kv_head = mx.unflatten(queries * scoring.scale, 1, (keys.shape[1], -1))
    scores = (by_kv_head @ keys.swapaxes(2, 3))[:, :, :, None]
    weights = scoring.weights(scores, visible[:, None, None, None]).squeeze(3)
    return (weights @ values).flatten(1, 2)


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random, stored = np.random.default_rng(0), KVFormat.of(template)
    kv_heads, each = (4, 8) if full_size else (2, 4)  # pages of a prompt, and of a completion

    def normal(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(stored.dtype)

    pages = random.permutation(each * (rows + rows // 8 + 1)).reshape(-1, each)
    lengths = random.integers(each * PAGE // 2 if full_size else 1, each * PAGE + 1, len(pages))
    table = np.zeros((rows, 2 + 2 * each), np.int32)
    for row in range(rows):
        prompt = rows + row // 8
        used = [*pages[prompt, : math.ceil(lengths[prompt] / PAGE)], *pages[row]]
        table[row, : 2 + len(used)] = lengths[prompt], lengths[row], *used

    keys, values = normal(2, pages.size * PAGE, kv_heads, stored.size)
    records = kv_format.fallback(keys, values, stored) if stored.bits else stored.pack(keys, values)
    cuts = [] if full_size else [n * PAGE for n in range(1, MOST_SEGMENTS)]
    return [
        normal(rows, kv_heads * template["REPEATS"], stored.size),
        mx.split(records, cuts) if cuts else [records],
        mx.array(table),
        stored,
        Scoring(
            stored.size**-0.5,
            None if full_size or rows == 1 else 100,
            2.0 if template["CAPPED"] else None,
            normal(kv_heads * template["REPEATS"]) if template["SINKS"] else None,
        ),
    ]


_VARIANTS = [
    variant(KVFormat(mx.bfloat16, 128), 2),
    variant(KVFormat(mx.bfloat16, 256), 4),
    variant(KVFormat(mx.float16, 80), 1),
    variant(KVFormat(mx.float32, 64), 3),
    variant(KVFormat(mx.bfloat16, 128, 8), 2),
    variant(KVFormat(mx.bfloat16, 64, 4), 7),
    variant(KVFormat(mx.float16, 32, 2), 8),
    variant(KVFormat(mx.bfloat16, 512, 8), 3),
    variant(KVFormat(mx.float32, 64), 2, Scoring(1.0, cap=2.0, sinks=mx.array(0))),
]
KERNEL = Kernel(paged_attention, fallback, _random_arguments, _VARIANTS)
