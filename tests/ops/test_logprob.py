import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops.logprob import token_logprobs
from tests.emulator import as_gpu


def naive(logits, tokens, temperature):
    x = np.array(logits.astype(mx.float32), np.float64) / temperature
    x -= np.logaddexp.reduce(x, -1, keepdims=True)
    entropies = -(np.exp(x) * np.where(np.isinf(x), 0, x)).sum(-1)
    onehot = np.arange(x.shape[1]) == np.array(tokens)[:, None]
    return x[onehot], entropies, (onehot - np.exp(x)) / temperature


def check(values, tokens, temperature=0.6, dtype=mx.float32):
    logits, tokens = mx.array(values).astype(dtype), mx.array(tokens)
    logprobs, entropies, gradient = token_logprobs(logits, tokens, temperature, with_gradient=True)
    expected = naive(logits, tokens, temperature)
    assert (logprobs.dtype, entropies.dtype, gradient.dtype) == (mx.float32, mx.float32, dtype)
    np.testing.assert_allclose(logprobs, expected[0], atol=1e-5, rtol=1e-6)
    np.testing.assert_allclose(entropies, expected[1], atol=1e-5)
    rounding = max(mx.finfo(dtype).eps, 3e-5)
    np.testing.assert_allclose(gradient.astype(mx.float32), expected[2], rtol=rounding, atol=1e-6)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_values_and_gradient_equal_a_float64_softmax(either, dtype):
    random = np.random.default_rng(0)
    check(random.normal(0, 3, (9, 4099)), random.integers(0, 4099, 9), dtype=dtype)


@pytest.mark.parametrize("vocab", [1, 5, 512, 4096, 151936])
def test_any_vocabulary_size_works_up_to_its_last_token(either, vocab):
    check(np.random.default_rng(1).normal(0, 3, (1, vocab)), [vocab - 1])


def test_a_cap_applies_to_the_values_and_the_gradient(either):
    logits, tokens = mx.array(np.random.default_rng(3).normal(0, 9, (3, 4099))), mx.array([0, 7, 9])
    squashed = mx.tanh(logits / 4)
    logprobs, entropies, gradient = naive(4 * squashed, tokens, 0.6)
    expected = logprobs, entropies, gradient * (1 - np.array(squashed) ** 2)
    for ours, right in zip(token_logprobs(logits, tokens, 0.6, True, 4.0), expected, strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5)


def test_masked_logits_have_no_weight(either):
    values = np.random.default_rng(2).normal(0, 3, (2, 5000))
    values[0, 1:] = values[1, :4500] = -np.inf
    check(values, [0, 4700])


def test_huge_logits_and_a_low_temperature_do_not_overflow(either):
    check(np.random.default_rng(3).normal(0, 1e4, (2, 700)), [3, 4], temperature=1e-3)


def test_a_masked_token_gets_a_finite_logprob_of_no_probability(either):
    logits = mx.array([[0.0] * 9 + [-np.inf]])
    logprob = token_logprobs(logits, mx.array([9]), 1.0, with_gradient=True)[0].item()
    assert -np.inf < logprob < -1e29


def test_a_nan_logit_shows_in_its_own_row_only(either):
    logits = mx.zeros((2, 600))
    logits[0, 77] = np.nan
    for result in token_logprobs(logits, mx.array([0, 0]), 1.0, with_gradient=True):
        assert mx.isnan(result[0]).all() and mx.isfinite(result[1]).all()


def test_the_forward_pass_alone_gives_the_same_values_from_a_strided_input(either):
    logits, tokens = mx.random.normal((700, 9), key=mx.random.key(0)).T, mx.arange(9)
    logprobs, entropies = token_logprobs(logits, tokens.astype(mx.uint32), 2)
    np.testing.assert_allclose([logprobs, entropies], naive(logits, tokens, 2)[:2], atol=1e-5)


def test_no_rows_launch_nothing():
    with as_gpu() as launches:
        results = token_logprobs(mx.zeros((0, 9)), mx.zeros(0, mx.int32), 1.0)
    assert [result.shape for result in results] == [(0,), (0,)] and not launches
