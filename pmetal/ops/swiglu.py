"""SwiGLU, silu(gate) * up. Its backward pass keeps only those two, where MLX's keeps four."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import cpu, dispatch, metal
from pmetal.ops.check import FLOAT_TYPES, Kernel

_THREADS, _RUN = 256, 4  # as in swiglu.metal


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    dtype = mx.result_type(gate, up)

    def run(gate: mx.array, up: mx.array, cotangent: mx.array | None = None) -> list[mx.array]:
        function = dispatch.choose(KERNEL, variant(dtype, cotangent is not None))
        return (function if gate.size else fallback)(gate, up, cotangent)

    function: Any = mx.custom_function(lambda gate, up: run(gate, up)[0])
    function.vjp(lambda primals, cotangent, _: run(primals[0], primals[1], cotangent))
    return function(*mx.broadcast_arrays(gate.astype(dtype), up.astype(dtype)))


def variant(dtype: mx.Dtype, with_gradient: bool) -> metal.Variant:
    return metal.Variant.of("swiglu", T=dtype, GRADIENT=with_gradient)


def fused(gate: mx.array, up: mx.array, cotangent: mx.array | None) -> list[mx.array]:
    with_gradient = cotangent is not None
    results = metal.launch(
        variant(gate.dtype, with_gradient),
        inputs={
            "gate": gate.flatten(),
            "up": up.flatten(),
            # Every buffer must be bound, even if it is not read.
            "cotangent": mx.array([0], gate.dtype) if cotangent is None else cotangent.flatten(),
        },
        outputs={
            "first": ((gate.size,), gate.dtype),
            "second": ((gate.size if with_gradient else 1,), gate.dtype),
        },
        threads=_THREADS,
        groups=(math.ceil(gate.size / (_THREADS * _RUN)), 1),
    )
    return [x.reshape(gate.shape) for x in results[: 1 + with_gradient]]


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


def _forward(gate: np.ndarray, up: np.ndarray, value: np.ndarray) -> None:
    np.divide(gate, _one_over_sigmoid(gate, out=value), out=value)
    value *= up


def _backward(*arrays: np.ndarray) -> None:
    gate, up, cotangent, of_gate, of_up = arrays
    divisor = _one_over_sigmoid(gate, out=of_gate)
    silu = np.divide(gate, divisor, out=of_up)
    np.divide(1 - silu, divisor, out=of_gate)
    of_gate += silu
    of_gate *= up
    of_gate *= cotangent
    of_up *= cotangent


def _one_over_sigmoid(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.exp(np.negative(x, out=out), out=out)
    return np.add(out, 1, out=out)


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    shape = (3, rows, 16, 3072) if full_size else (3, rows, 131)
    values = 3 * np.random.default_rng(0).standard_normal(shape, np.float32)
    gate, up, cotangent = mx.array(values).astype(template["T"])
    return [gate, up, cotangent if template["GRADIENT"] else None]


_VARIANTS = [variant(dtype, flag) for dtype in FLOAT_TYPES for flag in (True, False)]
KERNEL = Kernel(fused, fallback, _random_arguments, _VARIANTS, vectorised)
