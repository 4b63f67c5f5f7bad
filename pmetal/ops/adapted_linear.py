"""A frozen linear layer plus its LoRA term, for training: base(x) + scale * x @ a @ b.

The low-rank products are bound by memory and the base's by arithmetic. So each sum, forwards and
backwards, is folded into a product, and the scale is applied where the array is narrow.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from pmetal.ops import cpu


def adapted_linear(
    base: nn.Module, x: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """`x` is [tokens, inputs], and has the type of `a`, `b` and the base's output."""
    is_matrix = type(base) is nn.Linear and "bias" not in base

    def scaled(left: mx.array, right: mx.array) -> mx.array:
        return mx.addmm(mx.array(0, x.dtype), left, right, alpha=scale)

    def forward(x: mx.array, a: mx.array, b: mx.array) -> list[mx.array]:
        low = scaled(x, a)
        y = mx.addmm(low @ b, x, base.weight.T) if is_matrix else mx.addmm(base(x), low, b)
        return [y, low]

    def backward(
        primals: list[mx.array], cotangents: list[mx.array], outputs: list[mx.array]
    ) -> list[mx.array]:
        (x, a, b), of_y, low = primals, cotangents[0], outputs[1]
        of_low = scaled(of_y, b.T)
        if is_matrix:
            of_x = mx.addmm(of_low @ a.T, of_y, base.weight)
        else:
            of_x = mx.addmm(mx.vjp(base, [x], [of_y])[1][0], of_low, a.T)
        return [of_x, cpu.in_turn(x.T @ of_low), cpu.in_turn(low.T @ of_y)]

    function: Any = mx.custom_function(forward)
    function.vjp(backward)
    return function(x, a, b)[0]
