"""Checks the gradient of MLX's causal attention against the gradient of its definition.

On Metal, MLX has a fused backward pass for heads of 64 or more, and training relies on it. A
completion attends to its prompt, so training calls it with fewer queries than keys.
"""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pmetal.ops import causal
from pmetal.ops.scoring import Scoring

CASES = [(mx.float32, 64), (mx.float16, 64), (mx.bfloat16, 64), (mx.bfloat16, 128)]  # head sizes
# Relative errors. Some GPUs multiply float32 matrices with only float16's precision.
_TOLERANCES = {mx.float32: 5e-3, mx.float16: 1e-2, mx.bfloat16: 5e-2}


@dataclass(frozen=True)
class BackwardCheck:
    """The result for one type and head size. Its fields are keys of `pmetal doctor --json`."""

    variant: str
    fused: bool  # whether MLX used its fused backward pass
    error: float | None  # the largest relative error of the gradients of q, k and v
    fault: str | None  # why it is wrong; None if it is right


def check_backward(
    dtype: mx.Dtype, head_size: int, queries: int = 1025, keys: int = 1283
) -> BackwardCheck:
    """The default lengths are those of a long completion, and are aligned to no tile."""
    variant = f"{str(dtype).removeprefix('mlx.core.')} size={head_size}"
    fused = causal.has_fused_backward(queries, keys, head_size, dtype.size)
    try:
        error = _error(dtype, head_size, queries, keys)
    except (RuntimeError, ValueError) as failure:
        reason = str(failure).partition("\n")[0][:200]
        return BackwardCheck(variant, fused, None, f"does not run: {reason}")
    if error <= _TOLERANCES[dtype]:
        return BackwardCheck(variant, fused, error, None)
    fault = f"differs from the unfused gradient by {error:.1e}"
    return BackwardCheck(variant, fused, error if math.isfinite(error) else None, fault)


def _error(dtype: mx.Dtype, head_size: int, queries: int, keys: int) -> float:
    random, scale = np.random.default_rng(0), head_size**-0.5
    q, k, v, cotangent = (
        mx.array(random.standard_normal((2, heads, length, head_size), np.float32)).astype(dtype)
        for heads, length in ((4, queries), (2, keys), (2, keys), (4, queries))
    )

    def attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return causal.causal_attention(q, k, v, Scoring(scale))

    def unfused(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        scores = scale * q @ mx.repeat(k, 2, axis=1).swapaxes(2, 3)
        visible = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)
        return mx.softmax(mx.where(visible, scores, -mx.inf), axis=-1) @ mx.repeat(v, 2, axis=1)

    found = mx.vjp(attention, [q, k, v], [cotangent])[1]
    mx.eval(found)  # a GPU error must surface before the CPU's stream waits for the result
    with mx.stream(mx.cpu):
        wide = [x.astype(mx.float32) for x in (q, k, v, cotangent)]
        expected = mx.vjp(unfused, wide[:3], wide[3:])[1]
        pairs = zip(found, expected, strict=True)
        return float(np.max([float(mx.linalg.norm(a - b) / mx.linalg.norm(b)) for a, b in pairs]))
