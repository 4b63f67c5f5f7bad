"""Samples a token from each row of logits, with counter-based noise, and returns its log-prob.

It uses the Gumbel-max trick twice. The vocabulary is split into interleaved lanes; a lane is
sampled by its total probability, and then a token within it. The sample is exact, and needs about
800 noise values instead of 150,000.
"""

from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import cpu, dispatch, metal
from pmetal.ops.check import FLOAT_TYPES, Kernel
from pmetal.ops.logprob import LANES, LOWEST, as_lanes, lane_sums, random_logits, shift
from pmetal.ops.noise import gumbel


def sample_tokens(
    logits: mx.array, keys: mx.array, temperatures: mx.array, cutoffs: mx.array | None = None
) -> list[mx.array]:
    """Returns int32 tokens [rows] and float32 log-probs [rows], for logits [rows, vocab].

    `keys` is uint32 [rows, 2]. `temperatures` (above 0) and `cutoffs` are float32 [rows]. A token
    whose logit is below its row's cutoff is never sampled, but still counts in the log-prob's
    normaliser. A row with a NaN or +inf logit gets a log-prob that is not finite.
    """
    function = dispatch.choose(KERNEL, variant(logits.dtype, cutoffs is not None))
    return (function if logits.size else fallback)(logits, keys, temperatures, cutoffs)


def variant(dtype: mx.Dtype, with_cutoffs: bool) -> metal.Variant:
    return metal.Variant.of("sample", T=dtype, CUTOFFS=with_cutoffs)


def fused(
    logits: mx.array, keys: mx.array, temperatures: mx.array, cutoffs: mx.array | None
) -> list[mx.array]:
    rows = logits.shape[0]
    return metal.launch(
        variant(logits.dtype, cutoffs is not None),
        inputs={
            "logits": logits,
            "keys": keys,
            "temperatures": temperatures,
            "cutoffs": temperatures if cutoffs is None else cutoffs,  # unread, but must be bound
        },
        outputs={"tokens": ((rows,), mx.int32), "logprobs": ((rows,), mx.float32)},
        threads=LANES,
        groups=(rows, 1),
    )


def fallback(
    logits: mx.array, keys: mx.array, temperatures: mx.array, cutoffs: mx.array | None
) -> list[mx.array]:
    shifted = shift(logits, temperatures[:, None])
    return _draw(logits, shifted, mx.exp(shifted), keys, cutoffs)


def vectorised(
    logits: mx.array, keys: mx.array, temperatures: mx.array, cutoffs: mx.array | None
) -> list[mx.array]:
    def weigh(*arrays: np.ndarray) -> None:
        x, temperature, shifted, weights = arrays
        np.subtract(x, x.max(-1, keepdims=True), out=shifted)
        shifted /= temperature
        np.exp(np.maximum(shifted, LOWEST, out=shifted), out=weights)

    shifted, weights = cpu.call(weigh, [logits, temperatures[:, None]], [logits.shape] * 2)
    return _draw(logits, shifted, weights, keys, cutoffs)


def _draw(
    logits: mx.array, shifted: mx.array, weights: mx.array, keys: mx.array, cutoffs: mx.array | None
) -> list[mx.array]:
    lanes = lane_sums(weights)
    log_mass = mx.log(lanes.sum(-1))
    if cutoffs is not None:
        weights = weights * (logits >= cutoffs[:, None])
        lanes = lane_sums(weights)
    lane = mx.argmax(mx.log(lanes) + gumbel(keys, mx.arange(LANES, dtype=mx.uint32)), -1)

    inside = mx.take_along_axis(as_lanes(weights, 0), lane[:, None, None], -1)[..., 0]
    candidates = lane[:, None] + LANES * mx.arange(inside.shape[1], dtype=mx.uint32)
    depth = mx.argmax(mx.log(inside) + gumbel(keys, candidates + LANES), -1)
    tokens = (lane + LANES * depth).astype(mx.int32)
    return [tokens, mx.take_along_axis(shifted, tokens[:, None], -1)[:, 0] - log_mass]


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random = np.random.default_rng(0)
    logits = random_logits(random, rows, full_size).astype(template["T"])
    keys = mx.array(random.integers(0, 2**32, (rows, 2), np.uint32))
    temperatures = mx.array(random.uniform(0.5, 2, rows), mx.float32)
    return [logits, keys, temperatures, mx.full(rows, 6.0) if template["CUTOFFS"] else None]


_VARIANTS = [variant(dtype, flag) for dtype in FLOAT_TYPES for flag in (False, True)]
KERNEL = Kernel(fused, fallback, _random_arguments, _VARIANTS, vectorised)
