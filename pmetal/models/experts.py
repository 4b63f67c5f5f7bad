"""Converts between MLX's layers of experts and those of transformers.

MLX has a `gate_proj` and an `up_proj`, each [experts, outputs, inputs]. transformers has one
`gate_up_proj`, whose outputs are the gate's and then the others, or in gpt-oss alternate.
"""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from pmetal.errors import InputError
from pmetal.models.adapter import Adapter
from pmetal.models.families import Family, family_of

GATE, UP, JOINED = "gate_proj", "up_proj", "gate_up_proj"
Factors = tuple[mx.array, mx.array]  # [..., rank, inputs] and [..., outputs, rank]


@dataclass(frozen=True)
class JoinedAdapter(Adapter):
    """Has layers named `gate_up_proj`, which only the model's family can tell how to split."""

    def renamed_for(self, model: nn.Module) -> Adapter:
        family = family_of({"model_type": getattr(model, "model_type", None)})
        return split_adapter(self, family).renamed_for(model)


def joined_path(path: str) -> str:
    parent, _, name = path.rpartition(".")
    return f"{parent}.{JOINED}" if name in (GATE, UP) else path


def join_outputs(gate: mx.array, up: mx.array, family: Family) -> mx.array:
    """Both are [experts, outputs, ...]."""
    if family.experts == "interleaved":
        return mx.stack([gate, up], axis=2).flatten(1, 2)
    return mx.concatenate([gate, up], axis=1)


def factors_of(adapter: Adapter, family: Family, *, joined: bool) -> dict[str, Factors]:
    """Each layer's factors. Joining adds the two ranks, and each keeps to its own outputs."""
    adapter = split_adapter(adapter, family)
    factors: dict[str, Factors] = {}
    for layer in adapter.layers:
        a, b = adapter.weights[f"{layer}.lora_a"], adapter.weights[f"{layer}.lora_b"]
        if a.ndim == 2:
            a, b = a.T, b.T
        elif joined and joined_path(layer) != layer:
            halves = (b, mx.zeros_like(b)) if layer.endswith(GATE) else (mx.zeros_like(b), b)
            layer, b = joined_path(layer), join_outputs(*halves, family)
            if other := factors.get(layer):
                a, b = mx.concatenate([other[0], a], axis=1), mx.concatenate([other[1], b], axis=2)
        factors[layer] = a, b
    return factors


def split_adapter(adapter: Adapter, family: Family) -> Adapter:
    """Gives the gate and the up projection each a copy of A, and their own outputs of B."""
    if not isinstance(adapter, JoinedAdapter):
        return adapter
    if family.experts is None:
        raise InputError(
            f"The adapter changes the experts' {JOINED}, and pmetal does not know how this model "
            "divides it. Give --model the model that it was trained on, or merge it into that "
            "model with PEFT."
        )
    weights = dict(adapter.weights)
    for layer in adapter.layers:
        if layer.endswith(f".experts.{JOINED}"):
            a, b = weights.pop(f"{layer}.lora_a"), weights.pop(f"{layer}.lora_b")
            alternate = family.experts == "interleaved"
            halves = (b[:, ::2], b[:, 1::2]) if alternate else mx.split(b, [b.shape[1] // 2], 1)
            for name, half in zip((GATE, UP), halves, strict=True):
                path = layer.removesuffix(JOINED) + name
                weights[f"{path}.lora_a"], weights[f"{path}.lora_b"] = a, half
    return Adapter(weights, adapter.scale)
