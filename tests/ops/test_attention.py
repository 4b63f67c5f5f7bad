import logging

import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops import attention, kv_format, registry
from pmetal.ops.attention import PAGE
from pmetal.ops.kv_format import KVFormat, group_size
from pmetal.ops.scoring import Scoring
from pmetal.ops.slot_attention import KV, SlotTable, slot_attention
from tests.emulator import as_gpu

# Slots out of order, shared (as by drafted tokens) and unused; lengths from 1 to the capacity.
PREFIX = SlotTable([2, 0, 2, 2, 0], [150, 1, 150, 150, 32])
SUFFIX = SlotTable([4, 0, 1, 1, 3], [70, 1, 8, 9, 32])


class Case:
    """Random queries and KV, each [2, slots, kv heads, positions, size]."""

    def __init__(self, dtype=mx.float32, size=64, repeats=3, bits=0, **scoring):
        random = np.random.default_rng(0)
        shapes = (5, 2 * repeats, size), (2, 3, 2, 160, size), (2, 6, 2, 96, size)
        self.queries, *self.kv = (mx.array(random.normal(0, 1, s)).astype(dtype) for s in shapes)
        self.format = KVFormat(dtype, size, bits)
        self.scoring = Scoring(**{"scale": size**-0.5} | scoring)

    def stored(self, x):
        bits = self.format.bits
        return tuple(mx.quantize(x, group_size(self.format.size), bits)) if bits else (x,)

    def slots(self):
        bits, group = self.format.bits or None, group_size(self.format.size)
        prefix, suffix = (KV(self.stored(k), self.stored(v), bits, group) for k, v in self.kv)
        return slot_attention(self.queries, prefix, PREFIX, suffix, SUFFIX, self.scoring)

    def paged(self, function, width=8):
        """The pages are shuffled, and lie in three segments."""
        tokens = mx.concatenate([x.swapaxes(2, 3).flatten(1, 2) for x in self.kv], axis=1)
        pack = kv_format.fallback if self.format.bits else lambda k, v, _: mx.stack([k, v], 1)
        pages = mx.unflatten(pack(*tokens, self.format), 0, (-1, PAGE))
        order = np.random.default_rng(0).permutation(len(pages))
        pool, place = pages[mx.array(order)].flatten(0, 1), np.argsort(order)
        table = np.zeros((5, 2 + width), np.int32)
        for n, row in enumerate(table):
            before = place[5 * PREFIX.slots[n] :][: -(-PREFIX.lengths[n] // PAGE)]
            used = [*before, *place[15 + 3 * SUFFIX.slots[n] :][:3]]
            row[: 2 + len(used)] = PREFIX.lengths[n], SUFFIX.lengths[n], *used
        segments, table = mx.split(pool, [7 * PAGE, 20 * PAGE]), mx.array(table)
        return function(self.queries, segments, table, self.format, self.scoring)

    def naive(self):
        def widen(x):
            data, *factors = self.stored(x)
            if factors:
                factors = [factor.astype(mx.float32) for factor in factors]
                data = mx.dequantize(data, *factors, group_size(x.shape[-1]), self.format.bits)
            return np.array(data.astype(mx.float32), np.float64)

        (prefix, suffix), mixed = map(widen, self.kv), []
        scale, window, cap, sinks = self.scoring
        for n, query in enumerate(np.array(self.queries.astype(mx.float32))):
            before = prefix[:, PREFIX.slots[n], :, : PREFIX.lengths[n]]
            own = suffix[:, SUFFIX.slots[n], :, : SUFFIX.lengths[n]]
            seen = np.concatenate([before, own], 2)[:, :, -(window or 0) :]
            keys, values = seen.repeat(len(query) // seen.shape[1], 1)
            scores = np.einsum("hd,hnd->hn", query, keys) * scale
            scores = cap * np.tanh(scores / cap) if cap else scores
            total = np.logaddexp.reduce(scores, -1, keepdims=True)
            total = total if sinks is None else np.logaddexp(total, np.array(sinks)[:, None])
            weights = np.exp(scores - total)
            mixed.append(np.einsum("hn,hnd->hd", weights, values))
        return np.array(mixed)


@pytest.fixture(params=["slots", "fallback", "kernel"])
def check(request):
    def compare(case, tolerance=1e-5):
        if request.param == "kernel":
            with as_gpu():
                mixed = case.paged(attention.paged_attention)
        else:
            mixed = case.slots() if request.param == "slots" else case.paged(attention.fallback)
        assert mixed.dtype == case.queries.dtype
        np.testing.assert_allclose(mixed.astype(mx.float32), case.naive(), atol=tolerance)

    compare.is_kernel = request.param == "kernel"
    with mx.stream(mx.default_device() if compare.is_kernel else mx.cpu):
        yield compare


@pytest.mark.parametrize("window", [None, 1, 8, 40, 100, 1000])
def test_a_query_sees_its_window_of_prefix_and_suffix(check, window):
    check(Case(window=window))


@pytest.mark.parametrize(("size", "repeats"), [(32, 8), (80, 1), (128, 7), (256, 4), (512, 3)])
def test_head_sizes_and_grouped_heads(check, size, repeats):
    check(Case(size=size, repeats=repeats))


@pytest.mark.parametrize(("bits", "size"), [(8, 96), (8, 512), (4, 128), (2, 32)])
def test_quantised_kv_equals_its_dequantised_values(check, bits, size):
    check(Case(size=size, bits=bits, window=100))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(mx.bfloat16, 0), (mx.float16, 0), (mx.bfloat16, 8)], ids=str
)
def test_sixteen_bit_types_are_right_to_their_rounding(check, dtype, bits):
    # The kernel rounds once. Plain MLX rounds every product, and on a CPU every partial sum.
    check(Case(dtype, 128, 2, bits), (2 if check.is_kernel else 8) * mx.finfo(dtype).eps)


def test_capped_scores_and_sinks(check):
    check(Case(window=40, cap=1.5, sinks=mx.arange(-2.0, 4.0)))


def test_large_scores_do_not_overflow(check):
    check(Case(scale=50.0), tolerance=1e-3)  # scores near 1,000 are rounded to 1e-4


def test_splits_that_have_no_positions_add_nothing():
    case = Case()
    with as_gpu():
        mixed = case.paged(attention.paged_attention, width=50)  # 25 splits, for 10 blocks or fewer
    np.testing.assert_allclose(mixed, case.naive(), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 2, 8, 32])
def test_a_few_sequences_are_split_over_many_threadgroups(rows, monkeypatch):
    grids = []

    def launch(variant, inputs, outputs, threads, groups, body=None):
        grids.append(groups)
        return [mx.zeros(*output) for output in outputs.values()]

    monkeypatch.setattr(attention.metal, "launch", launch)
    stored, table = KVFormat(mx.float32, 128), mx.zeros((rows, 66), mx.int32)
    queries = mx.zeros((rows, 16, 128))
    attention.paged_attention(queries, [stored.empty(32, 8)], table, stored, Scoring(1.0))
    assert np.prod(grids[0]) >= min(32 * rows, 128)


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        (KVFormat(mx.float32, 16), "size of 16"),
        (KVFormat(mx.float32, 576), "size of 576"),
        (KVFormat(mx.float32, 64, 6), "6-bit"),
    ],
)
def test_what_the_kernel_does_not_take_is_declined_with_one_line(stored, reason, caplog):
    with as_gpu(), caplog.at_level(logging.INFO, "pmetal"):
        assert not any(attention.has_kernel(stored, 2, Scoring(1.0)) for _ in range(2))
        assert registry.choices()["attention"] == "twin"
    (line,) = caplog.messages
    assert reason in line


@pytest.mark.parametrize("stored", [KVFormat(mx.float32, 32, 2), KVFormat(mx.bfloat16, 128, 8)])
def test_the_quantise_kernel_stores_what_mlx_does(stored):
    x = mx.array(np.random.default_rng(0).normal(0, 1, (2, 3, 2, stored.size))).astype(stored.dtype)
    x[0, 0], x[1, 0] = 0, mx.abs(x[1, 0]) + 1  # a group of zeros, and one that is far from zero
    with as_gpu() as launches:
        ours = stored.unpack(stored.pack(*x))
    theirs = stored.unpack(kv_format.fallback(*x, stored))
    assert launches == {"quantise": 1}
    assert (mx.abs(ours - theirs) > 1e-6).mean() < 0.01  # a tie may round either way
    assert mx.abs(ours - x.swapaxes(0, 1)).max() < 8 / (2**stored.bits - 1)
