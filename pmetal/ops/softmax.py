"""Attention's softmax and its gradient, which on a CPU run in NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import cpu


def softmax(scores: mx.array, visible: mx.array | None = None) -> mx.array:
    """Returns the softmax over the last axis, computed in float32, in the scores' type.

    `visible` is a boolean mask that broadcasts against the scores. If its last axis is shorter, it
    covers the last columns, and the earlier ones are all visible.
    """
    return (vectorised if cpu.takes(scores) else fallback)(scores, visible)


def fallback(scores: mx.array, visible: mx.array | None) -> mx.array:
    if visible is not None:
        if earlier := scores.shape[-1] - visible.shape[-1]:
            padding = [(0, 0)] * (visible.ndim - 1) + [(earlier, 0)]
            visible = mx.pad(visible, padding, constant_values=True)
        scores = mx.where(visible, scores, -mx.inf)
    return mx.softmax(scores, axis=-1, precise=True)


def vectorised(scores: mx.array, visible: mx.array | None) -> mx.array:
    shape, dtype, masks = scores.shape, scores.dtype, [] if visible is None else [visible]
    function: Any = mx.custom_function(lambda x: cpu.call(_forward, [x, *masks], [shape])[0])
    function.vjp(lambda _, slope, y: cpu.call(_backward, [y, slope], [shape])[0].astype(dtype))
    return function(scores).astype(dtype)


def _forward(*arrays: np.ndarray) -> None:
    scores, *masks, weights = arrays
    for visible in masks:
        np.copyto(weights, scores)
        np.copyto(weights[:, -visible.shape[1] :], -np.inf, where=~visible)
        scores = weights
    np.exp(np.subtract(scores, scores.max(-1, keepdims=True), out=weights), out=weights)
    weights *= 1 / weights.sum(-1, keepdims=True)


def _backward(weights: np.ndarray, cotangent: np.ndarray, gradient: np.ndarray) -> None:
    np.subtract(cotangent, np.vecdot(weights, cotangent)[:, None], out=gradient)
    gradient *= weights
