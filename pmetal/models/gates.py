"""A SwiGLU that keeps two arrays for the backward pass, where MLX's own rules keep four."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_ORIGINS = ("mlx_lm.models.activations", "mlx_vlm.models.activations")


@contextlib.contextmanager
def lean_gates(model: nn.Module) -> Iterator[None]:
    """Stands in for the libraries' shared `swiglu`, wherever the model's layers import it."""
    shared = [sys.modules[name].swiglu for name in _ORIGINS if name in sys.modules]
    scopes = [vars(sys.modules[name]) for name in {type(x).__module__ for x in model.modules()}]
    users = [(scope, scope["swiglu"]) for scope in scopes if scope.get("swiglu") in shared]
    for scope, _ in users:
        scope["swiglu"] = swiglu
    try:
        yield
    finally:
        for scope, original in users:
            scope["swiglu"] = original


def swiglu(gate: mx.array, up: mx.array) -> mx.array:
    function: Any = mx.custom_function(_value_and_slopes)
    function.vjp(lambda _, cotangents, outputs: [cotangents[0] * slope for slope in outputs[1:]])
    dtype = mx.result_type(gate, up)
    return function(*mx.broadcast_arrays(gate.astype(dtype), up.astype(dtype)))[0]


def _value_and_slopes(gate: mx.array, up: mx.array) -> list[mx.array]:
    sigmoid = mx.sigmoid(gate)
    silu = gate * sigmoid
    value = silu * up
    return [value, value + sigmoid * (up - value), silu]
