import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops import noise, sample
from pmetal.ops.logprob import LANES
from pmetal.ops.sample import sample_tokens
from tests.emulator import as_gpu


def keys(rows, seed=0):
    return noise.as_words([noise.key_of(seed, "token", row) for row in range(rows)])


def assert_fits(counts, probabilities):
    """Pearson's test at p = 0.001, with Wilson and Hilferty's form of the critical value."""
    expected = probabilities * counts.sum()
    assert expected.min() > 5
    freedom = len(counts) - 1
    critical = freedom * (1 - 2 / (9 * freedom) + 3.09 * (2 / (9 * freedom)) ** 0.5) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < critical


# Of the likely tokens, several share a lane and several do not, so both draws are tested.
@pytest.mark.parametrize(
    ("likely", "temperature", "cutoff"),
    [
        (range(8), 1.0, None),
        ([0, 3, 3 + LANES, 3 + 2 * LANES, 40, 40 + LANES, 511, 1100], 0.6, None),
        ([0, 3, 3 + LANES, 3 + 2 * LANES, 40, 40 + LANES, 511, 1100], 1.5, 8.4),
    ],
)
def test_frequencies_pass_a_chi_squared_test(either, likely, temperature, cutoff):
    draws, likely = 2000, list(likely)
    values = np.full(max(likely) + 2, 5.5)
    values[likely] = [8.5, 9.5, 8.0, 9.0, 8.4, 9.2, 8.2, 8.8]
    weights = np.exp(values / temperature) * (values >= (cutoff or 0))
    tokens, _ = sample_tokens(
        mx.broadcast_to(mx.array(values), (draws, len(values))),
        keys(draws),
        mx.full(draws, temperature),
        cutoff and mx.full(draws, cutoff),
    )
    counts = np.bincount(tokens, minlength=len(values))
    assert not counts[weights == 0].any()
    bins = [[t] for t in likely] + [np.delete(np.arange(len(values)), likely)]
    bins = [members for members in bins if weights[members].any()]
    shares = np.array([weights[members].sum() for members in bins]) / weights.sum()
    assert_fits(np.array([counts[members].sum() for members in bins]), shares)


@pytest.mark.parametrize("with_cutoffs", [False, True])
@pytest.mark.parametrize(
    ("rows", "vocab", "dtype"),
    [(64, 5000, mx.bfloat16), (9, 1500, mx.float16), (9, 5, mx.float32), (1, 270_000, mx.float32)],
)
def test_the_kernel_draws_the_fallbacks_tokens(rows, vocab, dtype, with_cutoffs):
    random = np.random.default_rng(0)
    values = random.normal(0, 2, (rows, vocab))
    values[:, 1::3] = -np.inf
    values[:, LANES * LANES :] += 8  # beyond one candidate a thread
    logits = mx.array(values).astype(dtype)
    cutoffs = mx.sort(logits)[:, -3].astype(mx.float32) if with_cutoffs else None
    arguments = (logits, keys(rows), mx.array(random.uniform(0.3, 2, rows)), cutoffs)
    with as_gpu():
        tokens, logprobs = sample.fused(*arguments)
    expected = sample.fallback(*arguments)
    assert tokens.tolist() == expected[0].tolist()
    np.testing.assert_allclose(logprobs, expected[1], atol=1e-5)


def test_the_logprob_is_tempered_and_ignores_the_cutoff(either):
    values = np.random.default_rng(1).normal(0, 2, (9, 1500)).astype(np.float32)
    tokens, logprobs = sample_tokens(
        mx.array(values), keys(9), mx.full(9, 0.6), mx.array(values.max(-1))
    )
    assert tokens.dtype == mx.int32 and tokens.tolist() == values.argmax(-1).tolist()
    x = values.astype(np.float64) / 0.6
    np.testing.assert_allclose(logprobs, x.max(-1) - np.logaddexp.reduce(x, -1), atol=1e-5)


def test_a_temperature_near_zero_is_greedy(either):
    values = np.random.default_rng(2).normal(0, 20, (9, 1500))
    tokens, logprobs = sample_tokens(mx.array(values), keys(9), mx.full(9, 1e-6))
    assert tokens.tolist() == values.argmax(-1).tolist() and not logprobs.any()


def test_a_draw_depends_on_its_key_and_not_on_its_batch(either):
    def draw(words):
        return sample_tokens(mx.zeros((len(words), 1500)), words, mx.ones(len(words)))[0].tolist()

    assert draw(keys(20))[::-2] == draw(keys(20)[::-2])
    assert len(set(draw(keys(20)) + draw(keys(20, seed=1)))) > 35


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_broken_logits_give_a_token_in_range_and_a_logprob_that_is_not_finite(either, bad):
    tokens, logprobs = sample_tokens(mx.full((9, 30), bad), keys(9), mx.ones(9))
    assert ((tokens >= 0) & (tokens < 30)).all() and not mx.isfinite(logprobs).any()


def test_noise_is_uniform_over_keys_and_over_counters():
    bits = np.array(noise.random_bits(keys(256), mx.arange(256, dtype=mx.uint32))) >> 29
    for pairs in (8 * bits[::2] + bits[1::2], 8 * bits[:, ::2] + bits[:, 1::2]):
        assert_fits(np.bincount(pairs.ravel()), np.full(64, 1 / 64))
