"""The gated delta rule (arXiv 2412.06464), which is Qwen3.5's recurrence, over whole spans.

For each head and token, with a state S of [value size, key size]:

    S = decay * S        S = S + beta * (v - S k) k^T        y = S q
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import device
from pmetal.ops.graph import primitives_of

log = logging.getLogger(__name__)

CHUNK = 32  # tokens
# Before the M5, the backward kernel stores the state of every token of a call, and indexes those
# with 32 bits. For Qwen3.5-4B, this many bytes are 1,024 tokens.
MOST_STORED = 2**31
_TOLERANCES = {mx.float32: 5e-3, mx.float16: 1e-2, mx.bfloat16: 5e-2}  # as in causal_check.py
_LOWEST = -100.0  # of a log decay; the differences of a chunk's running sums stay precise


class GatedDelta:
    """Takes q and k [rows, length, key heads, key size], v [rows, length, heads, value size], and
    the decay's log and beta, each [rows, length, heads].

    The state is float32, [rows, heads, value size, key size].
    """

    def empty_state(self, *inputs: mx.array) -> mx.array:
        _, k, v, *_ = inputs
        return mx.zeros((1, *v.shape[-2:], k.shape[-1]))

    def __call__(self, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        _, k, v, *_ = inputs
        if device.on_gpu() and has_kernel(k.shape[2:], v.shape[2:], v.dtype):
            return fused(state, *inputs)
        return (_one_token if v.shape[1] == 1 else chunked)(state, *inputs)

    @staticmethod
    def advance(state: mx.array, lengths: mx.array, *inputs: mx.array) -> mx.array:
        q, k, v, log_decay, beta = inputs
        counts = (mx.arange(v.shape[1]) < lengths[:, None])[..., None]
        return GatedDelta()(state, q, k, v, log_decay * counts, beta * counts)[1]


def fused(state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    """Makes as few calls of MLX's kernel as `MOST_STORED` allows."""
    q, k, v, log_decay, beta = inputs
    step = max(CHUNK, MOST_STORED // state.nbytes)
    cuts, outputs = list(range(step, v.shape[1], step)), []
    arrays = q, k, v, mx.exp(log_decay), beta
    parts = (mx.split(x, cuts, axis=1) if cuts else [x] for x in arrays)
    for q, k, v, decay, beta in zip(*parts, strict=True):
        y, state = mx.fast.gated_delta_update(q, k, v, decay, beta, state)
        outputs.append(y)
    return mx.concatenate(outputs, axis=1), state


@functools.cache
def has_kernel(key_shape: tuple[int, ...], value_shape: tuple[int, ...], dtype: mx.Dtype) -> bool:
    """Whether MLX has Metal kernels for these heads, whose values and gradients are right.

    Without them, its function takes one token at a time.
    """
    random, length = np.random.default_rng(0), 2 * CHUNK + 3

    def normal(*shape: int) -> mx.array:
        return mx.array(random.standard_normal((2, *shape), np.float32))

    q, k = (key_shape[1] ** -0.5 * normal(length, *key_shape) for _ in range(2))
    state, v = normal(*value_shape, key_shape[1]), normal(length, *value_shape)
    gates = -mx.abs(normal(length, value_shape[0])) / 8, mx.sigmoid(normal(length, value_shape[0]))
    arrays = [state, *(x.astype(dtype) for x in (q, k, v)), *gates]

    def results(function: Callable[..., Any]) -> list[mx.array]:
        values, gradients = mx.vjp(function, arrays, [arrays[3], state])
        return [x.astype(mx.float32) for x in (*values, *gradients)]

    found = results(fused)
    if "GatedDeltaUpdateVJP" not in primitives_of(found):
        return False
    mx.eval(found)  # a GPU error must surface before the CPU's stream waits for the result
    with mx.stream(mx.cpu):
        pairs = zip(found, results(chunked), strict=True)
        error = np.max([float(mx.linalg.norm(a - b) / mx.linalg.norm(b)) for a, b in pairs])
    if not (is_right := bool(error <= _TOLERANCES[dtype])):
        log.warning("Using plain MLX, since its gated delta kernel is off by %.1e.", error)
    return is_right


def chunked(state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    """Solves for a chunk's updates by matrix products, and passes the state between chunks."""
    (_, length, heads, _), dtype = inputs[2].shape, inputs[2].dtype
    size = min(CHUNK, length)

    def in_chunks(x: mx.array) -> mx.array:
        """[chunks, rows, heads, size, width]. Padding neither decays the state nor adds to it."""
        x = x.astype(mx.float32).reshape(*x.shape[:3], -1)
        x = mx.repeat(x, heads // x.shape[2], axis=2) if x.shape[2] < heads else x
        x = mx.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)]) if length % size else x
        return mx.contiguous(mx.unflatten(x, 1, (-1, size)).transpose(1, 0, 3, 2, 4))

    q, k, v, log_decay, beta = map(in_chunks, inputs)
    total = mx.cumsum(mx.maximum(log_decay, _LOWEST), axis=-2)
    is_earlier = mx.tri(size, size, 0, mx.bool_)
    between = mx.exp(mx.where(is_earlier, total - total.swapaxes(-1, -2), -mx.inf))
    from_start, to_end = mx.exp(total), mx.exp(total[..., -1:, :] - total)
    solver = _inverse((beta * k) @ k.swapaxes(-1, -2) * between) * beta.swapaxes(-1, -2)
    by_chunk = (
        solver @ v,
        solver @ (from_start * k),
        from_start * q,
        q @ k.swapaxes(-1, -2) * between,
        to_end * k,
        from_start[..., -1:, :],
    )
    outputs = []
    for parts in zip(*(mx.split(x, len(x)) for x in by_chunk), strict=True):
        values, erased, queries, scores, keys, decay = (x.squeeze(0) for x in parts)
        updates = values - erased @ state.swapaxes(-1, -2)
        outputs.append(mx.addmm(queries @ state.swapaxes(-1, -2), scores, updates))
        state = mx.addmm(decay * state, updates.swapaxes(-1, -2), keys)
    y = mx.concatenate(outputs, axis=2).swapaxes(1, 2)
    return (y[:, :length] if length % size else y).astype(dtype), state


def _inverse(x: mx.array) -> mx.array:
    """Inverts the identity plus the part of `x` below its diagonal, by doubling the blocks.

    A series in powers of `x` would overflow when a chunk's keys are alike.
    """
    size = x.shape[-1]
    row, column = np.indices((size, size))

    def forward(x: mx.array) -> mx.array:
        inverse = mx.eye(size) - x * mx.array((row == column + 1) & (row % 2 == 1))
        for bit in range(1, (size - 1).bit_length()):
            corner = x * mx.array(((row ^ column) >> bit == 1) & (row > column))
            inverse = mx.addmm(inverse, inverse @ corner, inverse, alpha=-1)
        return inverse

    def backward(_: mx.array, cotangent: mx.array, inverse: mx.array) -> mx.array:
        turned = inverse.swapaxes(-1, -2)
        return turned @ cotangent @ turned * mx.array(-1.0 * (row > column), mx.float32)

    function: Any = mx.custom_function(forward)
    function.vjp(backward)
    return function(x)


def _one_token(state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    """One product reads the old state for both the key and the query."""
    q, k, v, log_decay, beta = (x.astype(mx.float32).swapaxes(1, 2) for x in inputs)
    both = mx.repeat(mx.concatenate([k, q], axis=2), v.shape[1] // k.shape[1], axis=1)
    decay, (k, q) = mx.exp(log_decay)[..., None], mx.split(both, 2, axis=2)
    of_key, of_query = mx.split(decay * (both @ state.swapaxes(-1, -2)), 2, axis=2)
    update = beta[..., None] * (v - of_key)
    y = of_query + update * (k * q).sum(-1, keepdims=True)
    state = mx.addmm(decay * state, update.swapaxes(-1, -2), k)
    return y.swapaxes(1, 2).astype(inputs[2].dtype), state
