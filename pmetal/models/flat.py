"""Keeps many tensors in a few flat buffers, so that an operation on all takes few launches."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx

from pmetal.models.tensors import Tensors

# An operation's temporary arrays are the size of a buffer, so a large set is cut into about this
# many, of at least this many elements.
_BUFFERS, _SMALLEST = 16, 2**21


@dataclass(frozen=True)
class FlatLayout:
    """The names and shapes of the tensors in each buffer. Equal sets get equal layouts."""

    shapes: list[dict[str, tuple[int, ...]]]

    @classmethod
    def of(cls, tensors: Tensors) -> "FlatLayout":
        least = max(_SMALLEST, sum(x.size for x in tensors.values()) // _BUFFERS)
        shapes: list[dict[str, tuple[int, ...]]] = []
        size = least
        for name, x in sorted(tensors.items()):
            if size >= least or x.size >= least:
                shapes.append({})
                size = 0
            shapes[-1][name] = x.shape
            size += x.size
        return cls(shapes)

    def zeros(self) -> list[mx.array]:
        return [mx.zeros(sum(map(math.prod, shapes.values()))) for shapes in self.shapes]

    def flatten(self, tensors: Tensors) -> list[mx.array]:
        if isinstance(tensors, FlatTensors):
            return tensors.buffers
        return [
            mx.concatenate([tensors[name].flatten() for name in names]) for names in self.shapes
        ]


class FlatTensors(dict[str, mx.array]):
    """Tensors by name, which are views of `buffers`."""

    def __init__(self, layout: FlatLayout, buffers: Iterable[mx.array]) -> None:
        self.layout, self.buffers = layout, list(buffers)
        for shapes, buffer in zip(layout.shapes, self.buffers, strict=True):
            cuts = list(itertools.accumulate(map(math.prod, shapes.values())))[:-1]
            parts = mx.split(buffer, cuts) if cuts else [buffer]
            self.update({n: x.reshape(shapes[n]) for n, x in zip(shapes, parts, strict=True)})

    @classmethod
    def in_float32(cls, tensors: Tensors) -> "FlatTensors":
        layout = FlatLayout.of(tensors)
        return cls(layout, (x.astype(mx.float32) for x in layout.flatten(tensors)))


def cast_like(tensors: Tensors, others: Tensors) -> Tensors:
    """Returns the namesakes of `others`, in their types. Flat buffers are cast whole."""
    if not isinstance(tensors, FlatTensors):
        return {name: tensors[name].astype(x.dtype) for name, x in others.items()}
    by_type = {
        dtype: FlatTensors(tensors.layout, (x.astype(dtype) for x in tensors.buffers))
        for dtype in {x.dtype for x in others.values()}
    }
    return {name: by_type[x.dtype][name] for name, x in others.items()}
