"""Adds the LoRA terms of a layer of experts to its output."""

from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import dispatch, metal
from pmetal.ops.check import Kernel

_THREADS = 256  # as in expert_lora.metal
_MOST_ROWS, _MOST_RANK = 512, 64  # the kernel reads an expert's A and B once for each row


def add_expert_lora(
    x: mx.array, base: mx.array, experts: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    """Takes `fallback`'s arguments. The result cannot be differentiated."""
    rank = a.shape[1]
    fits = experts.size <= _MOST_ROWS and rank <= _MOST_RANK and x.dtype == base.dtype
    function = dispatch.choose(KERNEL, variant(x.dtype, rank)) if fits else fallback
    return function(x, base, experts, a, b, scale)


def variant(dtype: mx.Dtype, rank: int) -> metal.Variant:
    return metal.Variant.of("expert_lora", T=dtype, RANK=rank)


def fused(
    x: mx.array, base: mx.array, experts: mx.array, a: mx.array, b: mx.array, scale: float
) -> mx.array:
    inputs = {"x": x.flatten(0, -2), "base": base.flatten(0, -2), "a": a, "b": b}
    inputs |= {"experts": experts.flatten(), "scale": mx.array(scale, mx.float32)}
    outputs = {"adapted": (base.shape, base.dtype)}
    kernel = variant(x.dtype, a.shape[1])
    return metal.launch(kernel, inputs, outputs, _THREADS, groups=(experts.size, 1))[0]


def fallback(
    x: mx.array,
    base: mx.array,
    experts: mx.array,
    a: mx.array,
    b: mx.array,
    scale: float,
    is_sorted: bool = False,
) -> mx.array:
    """`x` and `experts` are as `mx.gather_mm` takes them, and `base` is as it returns it.

    `a` is [experts, rank, inputs] and `b` is [experts, outputs, rank], both float32.
    """
    for weight in (a, b):
        x = mx.gather_mm(x, weight.swapaxes(1, 2), rhs_indices=experts, sorted_indices=is_sorted)
    return base + (scale * x).astype(base.dtype)


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random, rank = np.random.default_rng(0), template["RANK"]
    experts, chosen, inputs, outputs = (32, 4, 2048, 1024) if full_size else (3, 2, 300, 270)

    def normal(*shape: int, std: float = 1) -> mx.array:
        return mx.array(random.normal(0, std, shape), mx.float32)

    return [
        normal(rows, 1, 1, inputs).astype(template["T"]),
        normal(rows, chosen, 1, outputs).astype(template["T"]),
        mx.array(random.integers(0, experts, (rows, chosen)), mx.uint32),
        normal(experts, rank, inputs, std=inputs**-0.5),
        normal(experts, outputs, rank, std=rank**-0.5),
        2,
    ]


KERNEL = Kernel(
    fused, fallback, _random_arguments, [variant(mx.bfloat16, 16), variant(mx.float32, 4)]
)
