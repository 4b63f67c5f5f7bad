"""Lists the primitives of a lazy MLX graph, at any size and without computing it.

This module holds the meter's assumptions about `mx.export_function`: its callback gets every
primitive with its shapes, and while it traces, a Metal kernel can be put in a graph with no Metal.
"""

import collections
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

T = TypeVar("T")

VIEWS = frozenset(  # primitives that launch nothing, unless a reshape has to copy
    {
        *("Broadcast", "Transpose", "Slice", "Split", "Squeeze", "ExpandDims", "Reshape"),
        *("Flatten", "Unflatten", "StopGradient", "Copy", "Depends", "AsStrided", "Contiguous"),
    }
)


class Value(NamedTuple):
    """An array of the graph."""

    name: str
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Primitive(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    arguments: list[Any]


class Known(mx.array):
    """An array whose values matter, so that a tracer leaves it as it is."""


class Graph(NamedTuple):
    primitives: list[Primitive]  # each after those that it reads
    outputs: set[str]


def arrays_in(tree: Any) -> list[mx.array]:
    return [x for _, x in tree_flatten(tree) if isinstance(x, mx.array)]


def with_arrays(tree: T, arrays: Iterable[mx.array]) -> T:
    """Returns a copy of `tree` that has `arrays` in place of its own."""
    remaining = iter(arrays)
    return tree_map(lambda x: next(remaining) if isinstance(x, mx.array) else x, tree)


def placeholders(likes: Iterable[Any]) -> list[mx.array]:
    """Returns evaluated arrays with the shapes and types of `likes`, each stored as one element.

    Floats are 2, so that a gradient is clipped; flags are true; and integers are 0.
    """
    arrays = [mx.broadcast_to(mx.array(_filling(x.dtype), x.dtype), x.shape) for x in likes]
    _evaluate(arrays)
    return arrays


def while_exporting(function: Callable[[], T]) -> T:
    """Calls `function` where Metal kernels can be built. Its own arrays are ordinary ones."""
    results = []

    def traced(x: mx.array) -> mx.array:
        results.append(function())
        return x + 1

    mx.export_function(lambda record: None, traced, mx.array(0))
    return results[0]


def graph_of(arrays: Sequence[mx.array], compiled: bool = False) -> Graph:
    """Returns what evaluating `arrays` would run.

    An export merges equal subexpressions, as `mx.compile` does and an eager graph does not. So
    unless `compiled`, the merged ones are put back, each as the median primitive of its name.
    """
    eager = collections.Counter() if compiled else _counts(arrays)
    records: list[dict[str, Any]] = []
    mx.export_function(records.append, lambda _: list(arrays), mx.array(0))
    primitives = [
        Primitive(r["name"], _values(r["inputs"]), _values(r["outputs"]), r["arguments"])
        for r in records
        if r["type"] == "primitive"
    ]
    by_name = collections.defaultdict(list)
    for primitive in primitives:
        by_name[primitive.name].append(primitive)
    for name, kept in by_name.items():
        if name not in VIEWS and (merged := eager[name] - len(kept)) > 0:
            median = sorted(kept, key=lambda p: p.outputs[0].size)[len(kept) // 2]
            for n in range(merged):
                primitives.insert(n * len(primitives) // merged, median)
    outputs = next(r["outputs"] for r in records if r["type"] == "outputs")
    return Graph(primitives, {name for name, _, _ in outputs})


_evaluate = mx.eval  # MLX's own, whatever replaces it later


def _filling(dtype: mx.Dtype) -> float:
    return 2.0 if mx.issubdtype(dtype, mx.floating) else dtype == mx.bool_


def _values(triples: list[tuple[str, tuple[int, ...], mx.Dtype]]) -> list[Value]:
    return [Value(*triple) for triple in triples]


def _counts(arrays: Sequence[mx.array]) -> collections.Counter[str]:
    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return collections.Counter(re.findall(r'label ="(\w+)"', dot.getvalue()))
