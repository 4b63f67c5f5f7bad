import logging

import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops import registry
from pmetal.ops.attention import KV, SlotTable, decode_attention
from tests.emulator import as_gpu

# Slots out of order, shared (as by drafted tokens) and unused; lengths from 1 to the capacity.
PREFIX = SlotTable([2, 0, 2, 2, 0], [150, 1, 150, 150, 33])
SUFFIX = SlotTable([4, 0, 1, 1, 3], [70, 1, 8, 9, 32])


def store(random, shape, dtype, bits, group):
    plain = [mx.array(random.normal(0, 1, shape)).astype(dtype) for _ in range(2)]
    keys, values = (tuple(mx.quantize(x, group, bits)) if bits else (x,) for x in plain)
    return KV(keys, values, bits, group)


def rows_of(kv, table):
    """Returns each query's keys and values, as one array [2, kv heads, length, size]."""

    def widen(data, *factors):
        factors = [x.astype(mx.float32) for x in factors]
        x = mx.dequantize(data, *factors, kv.group_size, kv.bits) if kv.bits else data
        return np.array(x.astype(mx.float32), np.float64)

    both = np.stack([widen(*kv.keys), widen(*kv.values)])
    return [both[:, slot, :, :n] for slot, n in zip(table.slots, table.lengths, strict=True)]


def naive(queries, prefix, prefix_table, suffix, suffix_table, scale, window):
    queries, mixed = np.array(queries.astype(mx.float32)), []
    parts = zip(queries, rows_of(prefix, prefix_table), rows_of(suffix, suffix_table), strict=True)
    for query, before, own in parts:
        seen = np.concatenate([before, own], 2)[:, :, -(window or 0) :]
        keys, values = seen.repeat(len(query) // seen.shape[1], 1)
        scores = np.einsum("hd,hnd->hn", query, keys) * scale
        weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
        mixed.append(np.einsum("hn,hnd->hd", weights, values))
    return np.array(mixed)


def case(dtype=mx.float32, size=64, repeats=3, bits=(None, None), group=64, window=None):
    random = np.random.default_rng(0)
    queries = mx.array(random.normal(0, 1, (5, 2 * repeats, size))).astype(dtype)
    prefix = store(random, (3, 2, 150, size), dtype, bits[0], group)
    suffix = store(random, (6, 2, 70, size), dtype, bits[1], group)
    return [queries, prefix, PREFIX, suffix, SUFFIX, size**-0.5, window]


def check(arguments, tolerance=1e-5):
    mixed = decode_attention(*arguments)
    assert mixed.dtype == arguments[0].dtype
    np.testing.assert_allclose(mixed.astype(mx.float32), naive(*arguments), atol=tolerance)


@pytest.mark.parametrize("window", [None, 1, 8, 40, 100, 1000])
def test_a_query_sees_its_window_of_prefix_and_suffix(either, window):
    check(case(window=window))


@pytest.mark.parametrize(("size", "repeats"), [(32, 8), (80, 1), (128, 7), (256, 4)])
def test_head_sizes_and_grouped_heads(either, size, repeats):
    check(case(size=size, repeats=repeats))


@pytest.mark.parametrize(
    ("bits", "group"), [((8, 8), 32), ((4, 4), 64), ((2, 2), 32), ((None, 4), 32)]
)
def test_quantised_kv_equals_its_dequantised_values(either, bits, group):
    check(case(bits=bits, group=group, window=100))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(mx.bfloat16, None), (mx.float16, None), (mx.bfloat16, 8)], ids=str
)
def test_sixteen_bit_types_are_right_to_their_rounding(either, dtype, bits):
    # The kernel rounds once. The fallback rounds every product, and on a CPU every partial sum.
    roundings = 2 if either == "kernel" else 8
    check(case(dtype, 128, 2, (bits, bits)), roundings * mx.finfo(dtype).eps)


def test_one_sequence_of_one_position_with_tiny_buffers(either):
    random, table = np.random.default_rng(1), SlotTable([0], [1])
    prefix, suffix = (store(random, (1, 1, 1, 32), mx.float32, 2, 32) for _ in range(2))
    check([mx.ones((1, 1, 32)), prefix, table, suffix, table, 0.2, None])


def test_large_scores_do_not_overflow(either):
    arguments = case()
    arguments[5] = 50.0
    check(arguments, tolerance=1e-3)  # scores near 1,000 are rounded to 1e-4


def test_one_slot_table_serves_layers_with_different_windows(either):
    for window in (5, None, 60):
        check(case(window=window))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"size": 16}, "size of 16"), ({"size": 512}, "size of 512"), ({"bits": (6, 6)}, "6-bit")],
)
def test_what_the_kernel_does_not_take_goes_to_the_fallback_with_one_line(settings, reason, caplog):
    with as_gpu() as launches, caplog.at_level(logging.INFO, "pmetal"):
        check(case(**settings), tolerance=5e-3)
        check(case(**settings), tolerance=5e-3)
        assert registry.choices()["attention"] == "twin" and not launches
    (line,) = caplog.messages
    assert reason in line
