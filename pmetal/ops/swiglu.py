"""SwiGLU, silu(gate) * up. Its backward pass keeps only those two, where MLX's keeps four."""

from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import cpu


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    run = vectorised if cpu.takes(gate, up) else fallback
    function: Any = mx.custom_function(lambda gate, up: run(gate, up, None)[0])
    function.vjp(lambda primals, cotangent, _: run(primals[0], primals[1], cotangent))
    dtype = mx.result_type(gate, up)
    return function(*mx.broadcast_arrays(gate.astype(dtype), up.astype(dtype)))


def fallback(gate: mx.array, up: mx.array, cotangent: mx.array | None) -> list[mx.array]:
    """Returns the value or, given the value's cotangent, the gradients of `gate` and `up`."""
    if cotangent is None:
        return [gate * mx.sigmoid(gate) * up]
    gate = mx.depends([gate], [cotangent])[0]  # or MLX may compute the slopes early
    sigmoid = mx.sigmoid(gate)
    silu = gate * sigmoid
    return [cotangent * up * (silu + sigmoid * (1 - silu)), cotangent * silu]


def vectorised(gate: mx.array, up: mx.array, cotangent: mx.array | None) -> list[mx.array]:
    if cotangent is None:
        results = cpu.call(_forward, [gate, up], [gate.shape])
    else:
        results = cpu.call(_backward, [gate, up, cotangent], [gate.shape] * 2)
    return [x.astype(gate.dtype) for x in results]


def _forward(*arrays: np.ndarray) -> None:
    for gate, up, value in cpu.blocks(*arrays):
        np.divide(gate, _one_over_sigmoid(gate, out=value), out=value)
        value *= up


def _backward(*arrays: np.ndarray) -> None:
    for gate, up, cotangent, of_gate, of_up in cpu.blocks(*arrays):
        inverse = _one_over_sigmoid(gate, out=of_gate)
        silu = np.divide(gate, inverse, out=of_up)
        np.divide(1 - silu, inverse, out=of_gate)
        of_gate += silu
        of_gate *= up
        of_gate *= cotangent
        of_up *= cotangent


def _one_over_sigmoid(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.exp(np.negative(x, out=out), out=out)
    return np.add(out, 1, out=out)
