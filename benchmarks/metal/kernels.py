"""The bytes and FLOPs of pmetal's own Metal kernels, and of MLX's fused ones.

A kernel is taken to read each input once and to write each output once. One that does less, or
that is bound by its arithmetic, needs an entry in `_COSTS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import mlx.core as mx

from benchmarks.metal.chips import Op
from benchmarks.metal.graph import Value

Named = dict[str, Value]  # a kernel's inputs or outputs, by their names in its source


def _attention(op: Op, inputs: Named, outputs: Named) -> Op:
    """The first launch reads only the positions that its table names. The second merges splits."""
    if "pool0" not in inputs:
        return replace(op, kind="attention merge")
    position = inputs["pool0"].nbytes / inputs["pool0"].shape[0]
    return replace(op, bytes=inputs["queries"].nbytes + _bytes(outputs.values()), kv_bytes=position)


def _lora(op: Op, inputs: Named, outputs: Named) -> Op:
    """Multiplies each row by each A and B. Spare buffers repeat the first projection's."""
    factors = {x.name: x for name, x in inputs.items() if name[:-1] in ("a", "b")}.values()
    return replace(op, flops=2 * inputs["x"].shape[0] * sum(x.size for x in factors))


def _expert_lora(op: Op, inputs: Named, outputs: Named) -> Op:
    a, b = inputs["a"], inputs["b"]
    return replace(op, flops=2 * inputs["experts"].size * (a.size + b.size) // a.shape[0])


_COSTS: dict[str, Callable[[Op, Named, Named], Op]] = {
    "lora": _lora,
    "expert_lora": _expert_lora,
    "attention": _attention,
}


def custom_kernel(name: str, inputs: Named, outputs: Named) -> Op:
    op = streamed(name, [*inputs.values(), *outputs.values()])
    return _COSTS[name](op, inputs, outputs) if name in _COSTS else op


def streamed(kind: str, arrays: Iterable[Value | mx.array]) -> Op:
    """One launch that reads or writes each of `arrays` once."""
    distinct = {getattr(x, "name", n): x for n, x in enumerate(arrays)}.values()
    return Op(kind, _bytes(distinct), elements=sum(x.size for x in distinct))


def fused_attention(q: mx.array, k: mx.array, v: mx.array, backward: bool = False) -> Op:
    """`mx.fast.scaled_dot_product_attention` with a causal mask.

    Each channel of a visible score takes 4 FLOPs forwards and 10 backwards.
    """
    op = streamed("attention", [q, k, v, q] * (1 + backward))
    if q.shape[2] == 1:  # decoding, where the number of keys changes with each pass
        return replace(op, bytes=2 * q.nbytes, kv_bytes=2 * k.nbytes / (k.shape[0] * k.shape[2]))
    visible = q.size * (k.shape[2] - q.shape[2] / 2)
    return replace(op, flops=(10 if backward else 4) * visible, launches=1 + backward)


def gated_delta(inputs: Sequence[mx.array], backward: bool = False) -> Op:
    """`mx.fast.gated_delta_update`. A token takes 7 FLOPs for each number of the state.

    The backward pass runs the forward one again. Its 4 sums of atomics are first filled with zeros.
    """
    values, state = inputs[2], inputs[-1]
    op = streamed("delta rule", [*inputs, values, state] * (1 + backward))
    flops = 7 * state.size * values.shape[1] * (4 if backward else 1)
    return replace(op, flops=flops, launches=1 + 5 * backward)


def _bytes(arrays: Iterable[Value | mx.array]) -> int:
    return sum(x.nbytes for x in arrays)
