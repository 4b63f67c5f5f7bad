"""Tells which primitives MLX has chosen for a computation, which it has no API to report."""

import io
import re

import mlx.core as mx


def primitives_of(arrays: list[mx.array]) -> set[str]:
    """The names of the primitives in the arrays' lazy graph."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return set(re.findall(r'label ="(\w+)"', graph.getvalue()))
