"""Finds the chains of elementwise primitives that `mx.compile` turns into one kernel each."""

import collections

from benchmarks.metal.graph import Graph, Primitive, Value

_ELEMENTWISE = frozenset(
    {
        *("Abs", "ArcCos", "ArcCosh", "ArcSin", "ArcSinh", "ArcTan", "ArcTanh", "AsType", "Ceil"),
        *("Cos", "Cosh", "Erf", "ErfInv", "Exp", "Expm1", "Floor", "Log", "Log1p", "LogicalNot"),
        *("Negative", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Square", "Sqrt", "Tan", "Tanh"),
        *("BitwiseInvert", "Add", "ArcTan2", "BitwiseBinary", "Divide", "Equal", "Greater", "Less"),
        *("GreaterEqual", "LessEqual", "LogAddExp", "LogicalAnd", "LogicalOr", "Maximum", "Power"),
        *("Minimum", "Multiply", "NotEqual", "Remainder", "Subtract", "Select", "Broadcast"),
    }
)
_MOST_DEPTH, _MOST_INPUTS = 11, 24  # of one fused kernel


def fuse(graph: Graph) -> list[Primitive]:
    """Replaces each chain by one "Compiled" primitive.

    As in MLX, a chain grows backwards from its last primitive, and takes in a value only if nothing
    outside the chain reads it. A broadcast is the exception: each chain gets its own copy.
    """
    makers = {value.name: p for p in graph.primitives for value in p.outputs}
    readers = collections.defaultdict(set)
    for primitive in graph.primitives:
        for value in primitive.inputs:
            readers[value.name].add(primitive.outputs[0].name)

    def chain_to(last: Value) -> dict[str, Primitive]:
        chain: dict[str, Primitive] = {}
        inputs: set[str] = set()

        def visit(value: Value, depth: int) -> None:
            if value.name in chain:
                return
            maker = makers.get(value.name)
            if (
                maker is None
                or maker.name not in _ELEMENTWISE
                or depth >= _MOST_DEPTH
                or (value.name in graph.outputs and value.shape != last.shape)
                or (depth and maker.name != "Broadcast" and readers[value.name] - chain.keys())
            ):
                inputs.add(value.name)
                return
            inputs.discard(value.name)
            if len(inputs) < _MOST_INPUTS:
                chain[value.name] = maker
                for operand in maker.inputs:
                    visit(operand, depth + 1)

        visit(last, 0)
        return chain

    fused, taken = [], set()
    for primitive in reversed(graph.primitives):
        last = primitive.outputs[0]
        if last.name in taken:
            continue
        chain = chain_to(last) if primitive.name != "Broadcast" else {}
        if len(chain) > 1:
            inputs = {x.name: x for p in chain.values() for x in p.inputs if x.name not in chain}
            kept = [p.outputs[0] for n, p in chain.items() if n == last.name or n in graph.outputs]
            for name in chain:
                readers[name] -= chain.keys()
            taken |= {name for name in chain if not readers[name]}
            for name in inputs:
                readers[name] = readers[name] - chain.keys() | {f"{last.name}'s chain"}
            primitive = Primitive("Compiled", list(inputs.values()), kept, [])
        fused.append(primitive)
    return fused[::-1]
