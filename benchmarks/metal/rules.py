"""What each of MLX's primitives launches, reads and computes on Metal.

The rules follow the dispatch of MLX 0.32's Metal backend on an M3 or M4. Views are followed with
NumPy's strides, to know when a reshape or a kernel's input has to be copied.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import as_strided

from benchmarks.metal.chips import Op
from benchmarks.metal.graph import VIEWS, Primitive, Value

LINK = mx.complex64  # the type of the meter's own primitives, which cost nothing
_BYTE = np.empty(1, np.uint8)
_LEAST_VOCAB = 32_000  # tells the head from the other layers
_MOST_LORA_WIDTH = 48  # three stacked adapters of rank 16


@dataclass(frozen=True)
class Opaque:
    """The stated cost of a node that stands for a kernel, or for a whole compiled function."""

    ops: tuple[Op, ...]
    needs: Literal["rows", "no gaps", "any"] = "any"  # inputs of another layout are copied first


def ops_of(primitives: Iterable[Primitive], opaque: Callable[[Primitive], Opaque]) -> list[Op]:
    """Returns the GPU's work, in order. `opaque` gives the cost of a custom kernel's node."""
    views = _Views()
    ops: list[Op] = []
    for primitive in primitives:
        if any(x.dtype == LINK for x in (*primitive.inputs, *primitive.outputs)):
            continue
        if primitive.name in VIEWS:
            ops += views.follow(primitive)
        elif primitive.name == "CustomKernel":
            stated = opaque(primitive)
            ops += [_copy(x) for x in primitive.inputs if not views.suits(x, stated.needs)]
            ops += stated.ops
        else:
            ops.append(_op(primitive, views))
    return ops


class _Views:
    def __init__(self) -> None:
        self._views: dict[str, np.ndarray] = {}

    def __getitem__(self, x: Value) -> np.ndarray:
        if x.name in self._views:
            return self._views[x.name]
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
        return as_strided(_BYTE, x.shape, strides)

    def stored(self, x: Value) -> int:
        """The number of elements in memory, which broadcasting does not add to."""
        if (view := self._views.get(x.name)) is None:
            return x.size
        return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)

    def suits(self, x: Value, needs: str) -> bool:
        view = self._views.get(x.name)
        if needs == "any" or view is None or view.flags.c_contiguous:
            return True
        span = 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
        return needs == "no gaps" and span == view.size and view.strides[-1] == 1

    def follow(self, primitive: Primitive) -> Iterator[Op]:
        """Records the outputs as views of the inputs, or yields the copy that MLX would make."""
        for n, output in enumerate(primitive.outputs):
            view = self[primitive.inputs[n if primitive.name == "Depends" else 0]]
            if primitive.name == "Broadcast":
                view = np.broadcast_to(view, output.shape)
            elif primitive.name == "Transpose":
                view = view.transpose(primitive.arguments[0])
            elif primitive.name in ("Slice", "Split"):
                view = as_strided(_BYTE, output.shape, view.strides)
            elif primitive.name == "AsStrided":
                view = as_strided(_BYTE, output.shape, primitive.arguments[1])
            else:
                try:
                    view = np.reshape(view, output.shape, copy=False)
                except ValueError:
                    view = None
                if view is None or (primitive.name == "Contiguous" and not view.flags.c_contiguous):
                    yield _copy(output)
                    continue
            self._views[output.name] = view


def _copy(x: Value) -> Op:
    return Op("copy", 2 * x.nbytes, elements=2 * x.size)


def _op(primitive: Primitive, views: _Views) -> Op:
    name, inputs, outputs, _ = primitive
    written = sum(x.nbytes for x in outputs)
    read = sum(views.stored(x) * x.dtype.size for x in inputs)
    elements = sum(map(views.stored, {x.name: x for x in inputs}.values())) + outputs[0].size
    op = Op(name, read + written, elements=elements)
    match name:
        case "Matmul" | "AddMM":
            return _matmul(op, primitive, views)
        case "QuantizedMatmul":
            return _quantised_matmul(op, primitive)
        case "Gather" | "GatherAxis":
            return replace(op, bytes=2 * written)
        case "Scatter" | "ScatterAxis" | "SliceUpdate" | "DynamicSliceUpdate":
            # The target is written in place, unless it is a broadcast that must be filled first.
            update = inputs[1 if name.endswith("SliceUpdate") else -1]
            fills = views.stored(inputs[0]) == 1 and written > 8
            moved = 2 * views.stored(update) * update.dtype.size + fills * written
            return replace(op, bytes=moved, launches=1 + (fills or name == "DynamicSliceUpdate"))
        case "Concatenate":
            return replace(op, launches=len(inputs))
        case "Pad":
            return replace(op, launches=2)
        case "View":
            return replace(op, launches=0, bytes=0, elements=0)
    return op


def _matmul(op: Op, primitive: Primitive, views: _Views) -> Op:
    left, right, output = *primitive.inputs[:2], primitive.outputs[0]
    a, b = views[left], views[right]
    (m, k), n, batch = a.shape[-2:], b.shape[-1], math.prod(output.shape[:-2])
    if batch > 1 and views.stored(right) == k * n and a.flags.c_contiguous:
        m, batch = m * batch, 1
    is_lora = min(n, k) <= _MOST_LORA_WIDTH or (m <= _MOST_LORA_WIDTH and a.strides[-1] != 1)
    kind = "lora" if is_lora else "linear"
    kind = "head" if max(n, k) > _LEAST_VOCAB else "batched matmul" if batch > 1 else kind
    op = replace(op, kind=kind, flops=2 * batch * m * n * k)

    by_rows = a.strides[-1] == b.strides[-2] == 1 != b.strides[-1]
    if min(m, n) == 1 or (by_rows and m <= 15 and output.dtype != mx.float32):
        return op  # a matrix-vector kernel, whose repeated reads are taken to hit the cache
    split = None
    if batch == 1 and k >= max(m, n, 128):
        split = replace(op, launches=2, padded_flops=2 * _up(m, 16 if m < 40 else 32) * n * k)
    tiles = _up(m, 16) * _up(n, 16) // 256
    return replace(op, padded_flops=2 * batch * _up(m, 64) * n * k, tiles=tiles, split=split)


def _quantised_matmul(op: Op, primitive: Primitive) -> Op:
    k, (*rows, n) = primitive.inputs[0].shape[-1], primitive.outputs[0].shape
    m = math.prod(rows)
    op = replace(op, kind="head" if max(n, k) > _LEAST_VOCAB else "linear", flops=2 * m * n * k)
    if m < (15 if 2048 < max(k, n) <= 4096 else 13):
        return op  # a matrix-vector kernel
    is_split = bool(primitive.arguments[-1]) and _up(m, 32) * _up(n, 32) // 1024 <= 256
    return replace(op, launches=1 + is_split, padded_flops=2 * _up(m, 32) * n * k)


def _up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
