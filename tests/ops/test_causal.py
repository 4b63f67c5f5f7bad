import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops import causal, cpu
from pmetal.ops.scoring import Scoring


@pytest.fixture(autouse=True)
def small_unfused_tiles(monkeypatch):
    monkeypatch.setattr(causal, "TILE", 4)
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: False)


def inputs(queries, keys):
    random = np.random.default_rng(0)
    shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
    return [mx.array(random.normal(size=shape), mx.float32) for shape in shapes]


def by_definition(q, k, v, scoring):
    scale, window, cap, sinks = scoring
    k, v = mx.repeat(k, 2, axis=1), mx.repeat(v, 2, axis=1)
    back = np.arange(k.shape[2])[-q.shape[2] :, None] - np.arange(k.shape[2])
    seen = mx.array((back >= 0) & (back < (window or np.inf)))
    scores = scale * q @ k.swapaxes(2, 3)
    weights = seen * mx.exp(cap * mx.tanh(scores / cap) if cap else scores)
    spare = 0 if sinks is None else mx.exp(sinks)[:, None, None]
    return weights / (weights.sum(-1, keepdims=True) + spare) @ v


def shapes_computed(monkeypatch, queries, keys, window=None):
    shapes = []

    def record(q, k, *_):
        shapes.append((q.shape[2], k.shape[2]))
        return q

    monkeypatch.setattr(causal, "_attend", record)
    causal.causal_attention(*inputs(queries, keys), Scoring(1.0, window))
    return shapes


@pytest.mark.parametrize(
    "scoring",
    [
        *(Scoring(0.4, window) for window in (None, 1, 3, 6, 40)),
        Scoring(0.4, 6, cap=1.0),
        Scoring(0.4, sinks=mx.array([-1.0, 0.0, 1.0, 2.0])),
    ],
)
@pytest.mark.parametrize(("queries", "keys"), [(4, 4), (5, 5), (12, 12), (10, 17)])
@pytest.mark.parametrize("either", ["fallback", "vectorised"], indirect=True)
def test_tiles_give_the_values_and_gradients_of_the_definition(either, queries, keys, scoring):
    arrays = dict(zip("qkv", inputs(queries, keys), strict=True))

    def results(attention):
        def loss(qkv):
            mixed = attention(**qkv, scoring=scoring)
            return (mixed * arrays["q"]).sum(), mixed

        (_, mixed), gradients = cpu.value_and_grad(loss, arrays)
        return [mixed, *gradients.values()]

    for ours, right in zip(results(causal.causal_attention), results(by_definition), strict=True):
        np.testing.assert_allclose(ours, right, atol=2e-5)


def test_a_tile_attends_to_no_later_key_and_the_plan_counts_the_same(monkeypatch):
    assert shapes_computed(monkeypatch, 10, 13) == [(4, 7), (4, 11), (2, 13)]
    assert causal.unfused_scores(10, 13) == 4 * 7 + 4 * 11 + 2 * 13


def test_a_fused_kernel_gets_one_launch_unless_the_window_needs_a_mask(monkeypatch):
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: True)
    assert shapes_computed(monkeypatch, 12, 12) == [(12, 12)]
    assert shapes_computed(monkeypatch, 12, 12, window=3) == [(4, 4), (4, 6), (4, 6)]


def test_sinks_never_reach_mlxs_attention_which_cannot_differentiate_them_on_metal(monkeypatch):
    monkeypatch.setattr(causal, "has_fused_backward", lambda *shape: True)
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", None)
    arrays, scoring = inputs(12, 12), Scoring(0.4, sinks=mx.ones(4))
    mixed = causal.causal_attention(*arrays, scoring)
    np.testing.assert_allclose(mixed, by_definition(*arrays, scoring), atol=2e-5)
