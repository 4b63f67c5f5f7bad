"""Computes a token's log-prob and the entropy of softmax(logits / temperature), in float32."""

from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import cpu, dispatch, metal
from pmetal.ops.check import FLOAT_TYPES, Kernel
from pmetal.ops.scoring import soft_cap

LANES = 512  # a row of logits is summed in this many interleaved parts
LOWEST = -1e30  # stands in for a masked logit, since 0 * inf is NaN


def token_logprobs(
    logits: mx.array,
    tokens: mx.array,
    temperature: float,
    with_gradient: bool = False,
    cap: float | None = None,
) -> list[mx.array]:
    """Returns log-probs [rows] and entropies [rows], for logits [rows, vocab] of any float type.

    `with_gradient` adds a third result: d log-prob / d logits, in the logits' shape and type. MLX
    cannot differentiate the kernel, so call this inside an `mx.custom_function`. With a `cap`,
    cap * tanh(logit / cap) takes each logit's place.
    """
    function = dispatch.choose(KERNEL, variant(logits.dtype, with_gradient, cap is not None))
    return (function if logits.size else fallback)(logits, tokens, temperature, with_gradient, cap)


def variant(dtype: mx.Dtype, with_gradient: bool, is_capped: bool = False) -> metal.Variant:
    return metal.Variant.of("logprob", T=dtype, GRADIENT=with_gradient, CAPPED=is_capped)


def fused(
    logits: mx.array, tokens: mx.array, temperature: float, with_gradient: bool, cap: float | None
) -> list[mx.array]:
    rows = logits.shape[0]
    results = metal.launch(
        variant(logits.dtype, with_gradient, cap is not None),
        inputs={
            "logits": logits,
            "tokens": tokens.astype(mx.int32),
            "temperature": mx.array(temperature, mx.float32),
            "cap": mx.array(cap or 0, mx.float32),
        },
        outputs={
            "logprobs": ((rows,), mx.float32),
            "entropies": ((rows,), mx.float32),
            "gradient": (logits.shape if with_gradient else (1,), logits.dtype),
        },
        threads=LANES,
        groups=(rows, 1),
    )
    return results if with_gradient else results[:2]


def fallback(
    logits: mx.array, tokens: mx.array, temperature: float, with_gradient: bool, cap: float | None
) -> list[mx.array]:
    capped = soft_cap(logits, cap) if cap else logits
    shifted = shift(capped, mx.array(temperature))
    weights = mx.exp(shifted)
    mass = lane_sums(weights).sum(-1, keepdims=True)
    chosen = tokens[:, None]
    logprobs = mx.take_along_axis(shifted, chosen, -1) - mx.log(mass)
    entropies = mx.log(mass) - lane_sums(weights * shifted).sum(-1, keepdims=True) / mass
    if not with_gradient:
        return [logprobs[:, 0], entropies[:, 0]]
    gradient = weights * (-1 / temperature / mass)
    gradient = mx.put_along_axis(gradient, chosen, -mx.expm1(logprobs) / temperature, -1)
    if cap:
        gradient *= 1 - mx.square(capped / cap)
    return [logprobs[:, 0], entropies[:, 0], gradient.astype(logits.dtype)]


def vectorised(
    logits: mx.array, tokens: mx.array, temperature: float, with_gradient: bool, cap: float | None
) -> list[mx.array]:
    def run(*arrays: np.ndarray) -> None:
        x, chosen, logprobs, entropies, *gradient = arrays
        x = cap * np.tanh(x / cap) if cap else x
        shifted = x - x.max(-1, keepdims=True)
        shifted /= temperature
        weights = np.exp(np.maximum(shifted, LOWEST, out=shifted), *gradient)
        mass = weights.sum(-1, keepdims=True)
        logprobs[:] = np.take_along_axis(shifted, chosen, -1) - np.log(mass)
        shifted *= weights
        entropies[:] = np.log(mass) - shifted.sum(-1, keepdims=True) / mass
        if gradient:
            weights *= -1 / temperature / mass
            np.put_along_axis(weights, chosen, -np.expm1(logprobs) / temperature, -1)
            if cap:
                weights *= 1 - np.square(x / cap)

    shapes = [(len(tokens), 1)] * 2 + [logits.shape] * with_gradient
    logprobs, entropies, *gradient = cpu.call(run, [logits, tokens[:, None]], shapes)
    return [logprobs[:, 0], entropies[:, 0], *(x.astype(logits.dtype) for x in gradient)]


def shift(logits: mx.array, temperature: mx.array) -> mx.array:
    """Returns (logits - the row's maximum) / temperature, in float32."""
    x = logits.astype(mx.float32)
    return mx.maximum((x - x.max(-1, keepdims=True)) / temperature, LOWEST)


def as_lanes(x: mx.array, fill: float) -> mx.array:
    """Pads and reshapes [rows, vocab] to [rows, depth, LANES]. Token i is in lane i % LANES."""
    if short := -x.shape[1] % LANES:
        x = mx.pad(x, [(0, 0), (0, short)], constant_values=fill)
    return x.reshape(x.shape[0], x.shape[1] // LANES, LANES)


def lane_sums(x: mx.array) -> mx.array:
    """Sums each lane. On a CPU, a single float32 sum over a vocabulary would be off by 2e-4."""
    return as_lanes(x, 0).sum(1)


def random_logits(random: np.random.Generator, rows: int, full_size: bool) -> mx.array:
    values = 3 * random.standard_normal((rows, 151936 if full_size else 4501), np.float32)
    values[:, 1::4] = -np.inf
    return mx.array(values)


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random = np.random.default_rng(0)
    logits = random_logits(random, rows, full_size).astype(template["T"])
    tokens = mx.array(4 * random.integers(0, 1000, rows), mx.int32)
    return [logits, tokens, 0.7, template["GRADIENT"], 5.0 if template["CAPPED"] else None]


_VARIANTS = [variant(dtype, flag) for dtype in FLOAT_TYPES for flag in (True, False)]
_VARIANTS += [variant(mx.float32, flag, is_capped=True) for flag in (True, False)]
KERNEL = Kernel(fused, fallback, _random_arguments, _VARIANTS, vectorised)
