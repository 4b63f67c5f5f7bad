"""Adds LoRA terms to the stacked product of the projections that share an input."""

import itertools
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from pmetal.ops import dispatch, metal
from pmetal.ops.check import Kernel

_THREADS, _RUN = 256, 4  # as in lora.metal
_MOST_TERMS = 3
# The kernel reads A and B once for each row, and keeps a row of x A in registers. Beyond these
# sizes MLX's matrix products are the better choice.
_MOST_ROWS = _MOST_RANK = 64


class LoRATerm(NamedTuple):
    column: int  # where the projection's outputs begin in the stacked product
    a: mx.array  # [inputs, rank]
    b: mx.array  # [rank, outputs]


def add_lora(x: mx.array, base: mx.array, terms: list[LoRATerm], scale: float) -> list[mx.array]:
    """Returns each term's columns of `base` plus `scale * (x A) B`, with x's leading axes.

    `x` is [..., inputs] and `base` is [rows, columns]. The terms have one rank and one type. The
    result cannot be differentiated.
    """
    a = terms[0].a
    fits = (
        len(base) <= _MOST_ROWS
        and a.shape[1] <= _MOST_RANK
        and x.dtype == base.dtype
        and a.size >= 8  # a smaller input would be in another address space
        and all(b.shape[1] % _RUN == 0 and b.size >= 8 for _, _, b in terms)
    )
    kernel = variant(x.dtype, a.dtype, a.shape[1])
    return (dispatch.choose(KERNEL, kernel) if fits else fallback)(x, base, terms, scale)


def variant(dtype: mx.Dtype, adapter_dtype: mx.Dtype, rank: int) -> metal.Variant:
    return metal.Variant.of("lora", T=dtype, W=adapter_dtype, RANK=rank)


def fused(x: mx.array, base: mx.array, terms: list[LoRATerm], scale: float) -> list[mx.array]:
    widths = [term.b.shape[1] for term in terms]
    *starts, total = itertools.accumulate(widths, initial=0)
    parts = list(zip((term.column for term in terms), widths, starts, strict=True))
    inputs = {"x": x, "base": base, "scale": mx.array(scale, mx.float32)}
    spare = _MOST_TERMS - len(terms)  # every buffer must be bound to something
    inputs["parts"] = mx.array(parts + parts[:1] * spare, mx.uint32)
    for n, term in enumerate(terms + terms[:1] * spare):
        inputs |= {f"a{n}": term.a, f"b{n}": term.b}
    rows, shapes = len(base), [(*x.shape[:-1], width) for width in widths]
    (adapted,) = metal.launch(
        variant(x.dtype, terms[0].a.dtype, terms[0].a.shape[1]),
        inputs,
        outputs={"adapted": ((rows * total,) if starts[1:] else shapes[0], x.dtype)},
        threads=_THREADS,
        groups=(rows, len(terms)),
    )
    outputs = mx.split(adapted, [rows * n for n in starts[1:]]) if starts[1:] else [adapted]
    return [y.reshape(shape) for y, shape in zip(outputs, shapes, strict=True)]


def fallback(x: mx.array, base: mx.array, terms: list[LoRATerm], scale: float) -> list[mx.array]:
    rows = x.flatten(0, -2)
    outputs = [mx.addmm(base[:, n : n + b.shape[1]], rows @ a, b, scale) for n, a, b in terms]
    return [y.reshape(*x.shape[:-1], -1).astype(base.dtype) for y in outputs]


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    random, rank = np.random.default_rng(0), template["RANK"]
    inputs, widths = (2048, (2048, 1024, 1024)) if full_size else (300, (1040, 8, 64))

    def normal(dtype: mx.Dtype, *shape: int, std: float = 1) -> mx.array:
        return mx.array(random.normal(0, std, shape)).astype(dtype)

    terms = [
        LoRATerm(
            sum(widths[:n]),
            normal(template["W"], inputs, rank, std=inputs**-0.5),
            normal(template["W"], rank, width, std=rank**-0.5),
        )
        for n, width in enumerate(widths)
    ]
    return [normal(template["T"], rows, inputs), normal(template["T"], rows, sum(widths)), terms, 2]


_VARIANTS = [
    variant(mx.bfloat16, mx.bfloat16, 16),
    variant(mx.float16, mx.float32, 64),
    variant(mx.float32, mx.float32, 4),
]
KERNEL = Kernel(fused, fallback, _random_arguments, _VARIANTS)
