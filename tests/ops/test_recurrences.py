import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops

from pmetal.ops import gated_delta
from pmetal.ops.convolution import ShortConvolution
from pmetal.ops.gated_delta import GatedDelta
from tests.emulator import REAL_GPU


def normal(seed, *shape):
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32))


def delta_inputs(length):
    q, k = (normal(seed, 2, length, 2, 8) for seed in (0, 1))
    k /= mx.linalg.norm(k, axis=-1, keepdims=True)
    gates = -mx.abs(normal(2, 2, length, 4)) / 4, mx.sigmoid(normal(3, 2, length, 4))
    return [normal(4, 2, 4, 6, 8), q, k, normal(5, 2, length, 4, 6), *gates]


def token_by_token(state, q, k, v, log_decay, beta):
    return gated_delta_ops(q, k, v, mx.exp(log_decay), beta, state)


def assert_same(function, reference, arrays):
    def results(function):
        values, gradients = mx.vjp(function, arrays, [mx.cos(x) for x in reference(*arrays)])
        return [*values, *gradients]

    for ours, right in zip(results(function), results(reference), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-4 * max(1, mx.abs(right).max().item()))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("length", [1, 2, 7, 32, 70])
def test_the_delta_rule_has_the_values_and_gradients_of_its_definition(length):
    assert_same(GatedDelta(), token_by_token, delta_inputs(length))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("log_decay", [0.0, -1e4])
def test_chunks_survive_repeated_keys_and_extreme_decay(log_decay):
    state, q, k, v, decay, beta = delta_inputs(40)
    k, decay = mx.repeat(k[:, :1], 40, axis=1), mx.zeros_like(decay)
    decay[:, 3] = log_decay
    assert_same(GatedDelta(), token_by_token, [state, q, k, v, decay, mx.ones_like(beta)])


@pytest.mark.parametrize("length", [1, 2, 9])
def test_the_convolution_is_mlxs(length):
    layer = nn.Conv1d(5, 5, 4, groups=5)
    layer.weight, layer.bias = normal(3, 5, 4, 1), normal(0, 5)

    def in_mlx(state, x):
        whole = mx.concatenate([state, x], axis=1)
        return layer(whole), whole[:, -3:]

    arrays = [normal(1, 2, 3, 5), normal(2, 2, length, 5)]
    assert_same(ShortConvolution(layer.weight, layer.bias), in_mlx, arrays)


@pytest.mark.parametrize(
    ("recurrence", "arrays"),
    [
        (GatedDelta(), delta_inputs(4)),
        (ShortConvolution(normal(0, 5, 3, 1)), [normal(1, 2, 2, 5), normal(2, 2, 4, 5)]),
    ],
)
def test_a_state_advances_by_each_rows_own_length(recurrence, arrays):
    state, *inputs = arrays
    advanced = recurrence.advance(state, mx.array([0, 3]), *inputs)
    np.testing.assert_allclose(advanced[0], state[0], atol=1e-6)
    _, expected = recurrence(state, *(x[:, :3] for x in inputs))
    np.testing.assert_allclose(advanced[1], expected[1], atol=1e-5)


@pytest.mark.skipif(REAL_GPU, reason="pretends that MLX's own fallback is its kernel")
@pytest.mark.parametrize(
    ("has_primitive", "is_right"), [(False, True), (True, True), (True, False)]
)
def test_mlxs_kernel_is_used_only_if_it_exists_and_is_right(
    monkeypatch, caplog, has_primitive, is_right
):
    fused = gated_delta.fused
    if has_primitive:
        monkeypatch.setattr(gated_delta, "primitives_of", lambda _: {"GatedDeltaUpdateVJP"})
    if not is_right:  # a prompt would get no gradient from its completions
        monkeypatch.setattr(gated_delta, "fused", lambda s, *x: fused(mx.stop_gradient(s), *x))
    is_used = gated_delta.has_kernel.__wrapped__((1, 8), (2, 4), mx.float32)
    assert is_used == (has_primitive and is_right)
    assert bool(caplog.messages) != is_right


def test_no_call_of_mlxs_kernel_stores_more_states_than_allowed(monkeypatch):
    arrays, lengths, kernel = delta_inputs(90), [], mx.fast.gated_delta_update
    monkeypatch.setattr(gated_delta, "MOST_STORED", 40 * arrays[0].nbytes)
    monkeypatch.setattr(
        mx.fast, "gated_delta_update", lambda q, *x: lengths.append(q.shape[1]) or kernel(q, *x)
    )
    assert_same(gated_delta.fused, token_by_token, arrays)
    assert lengths == [40, 40, 10]
