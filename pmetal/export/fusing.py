"""Reads a base model's tensors as training saw them, and pairs them with an adapter's updates.

This works on the checkpoint's files and not on a loaded model. So the tensors that mlx-lm drops or
renames as it loads, such as a vision tower's, reach an export unchanged.
"""

import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_model
from safetensors import safe_open

from pmetal.errors import InputError
from pmetal.export import layout
from pmetal.models import hub
from pmetal.models.adapter import Adapter
from pmetal.models.config import mlx_config
from pmetal.models.families import family_of
from pmetal.models.layer_names import LayerIndex, expert_path
from pmetal.models.loading import QLORA, quantise_model
from pmetal.models.tensors import Tensors


@dataclass(frozen=True)
class Update:
    """An adapter's change to one tensor. Stacked experts add a leading axis to both factors."""

    down: mx.array  # [rank, inputs]
    up: mx.array  # [outputs, rank], with the adapter's scale in it

    def product(self) -> mx.array:
        return self.up @ self.down


@dataclass(frozen=True)
class Fusion:
    """The tensors are lazy. Pop each as it is written, or it stays in memory once it is read."""

    config: dict[str, Any]  # with nothing about quantisation
    base: Tensors  # dequantised, in float32
    updates: dict[str, Update]  # by the names in `base`
    is_mlx: bool  # whether the tensors are in MLX's layout, and not the Hub's


def read_fusion(source: Path, adapter: Adapter | None, *, for_hub: bool, qlora: bool) -> Fusion:
    """With `for_hub` the tensors are in the Hub's layout, and otherwise in the checkpoint's."""
    config = mlx_config(hub.read_config(source))
    tensors, is_mlx = _read(source, config)
    if family_of(config).offset_norms and not is_mlx:
        tensors = layout.round_norms_as_loaded(tensors)
    if qlora:
        _round_as_qlora_did(tensors, source, config)
    tensors = {
        name: tensor.astype(mx.float32) if mx.issubdtype(tensor.dtype, mx.floating) else tensor
        for name, tensor in tensors.items()
    }
    _settle_tied_head(tensors, config)
    if for_hub and is_mlx:
        tensors = layout.to_hub_layout(tensors, config)
    updates = _updates(adapter, tensors) if adapter else {}
    return Fusion(_unquantised(config), tensors, updates, is_mlx and not for_hub)


def _read(source: Path, config: dict[str, Any]) -> tuple[Tensors, bool]:
    """Returns the tensors, lazy and dequantised, and whether they are in MLX's layout."""
    files = hub.weight_files(source)
    tensors: Tensors = {}
    for file in files:
        tensors |= typing.cast(Tensors, mx.load(str(file)))
    overall = config.get("quantization") or {}
    if not overall and (foreign := config.get("quantization_config")):
        raise InputError(
            f"The base model is quantised with {foreign.get('quant_method')}, which cannot be "
            "fused into. Use --format peft, or give its float original as --model."
        )
    packed = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    for layer in packed if overall else ():
        own = overall[layer] if isinstance(overall.get(layer), dict) else overall
        parts = (tensors.pop(f"{layer}.{part}", None) for part in ("weight", "scales", "biases"))
        options = {key: own[key] for key in ("group_size", "bits", "mode") if key in own}
        tensors[f"{layer}.weight"] = _dequantised(*parts, **options)
    stored_as = (safe_open(files[0], "numpy").metadata() or {}).get("format")
    return tensors, bool(overall) or stored_as == "mlx"


def _dequantised(packed: Any, scales: Any, biases: Any, **options: Any) -> mx.array:
    if biases is not None:  # MLX rounds the result to the type of the scales
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    return mx.dequantize(packed, scales, biases, **options)


def _round_as_qlora_did(tensors: Tensors, source: Path, config: dict[str, Any]) -> None:
    """Quantises and dequantises the weights, because the adapter was trained on rounded ones."""
    # `locate` has refused a model with code of its own, unless the user trusts it.
    model, _ = load_model(
        source, lazy=True, model_config=mlx_config(config), trust_remote_code="model_file" in config
    )
    before = {path for path, module in model.named_modules() if "scales" in module}
    quantise_model(model)
    index = _index(tensors)
    for path, module in model.named_modules():
        if "scales" in module and path not in before:
            for name in _tensor_names(index, path, module.weight):
                parts = mx.quantize(tensors[name], QLORA["group_size"], QLORA["bits"])
                tensors[name] = _dequantised(*parts, **QLORA)


def _settle_tied_head(tensors: Tensors, config: dict[str, Any]) -> None:
    """Keeps either the saved head or tied embeddings, so that every library uses the same one."""
    if family_of(config).saved_head_wins and "lm_head.weight" in tensors:
        config["tie_word_embeddings"] = False
    elif config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)


def _updates(adapter: Adapter, tensors: Tensors) -> dict[str, Update]:
    index, updates = _index(tensors), {}
    for layer in adapter.layers:
        a, b = adapter.weights[f"{layer}.lora_a"], adapter.weights[f"{layer}.lora_b"]
        names = _tensor_names(index, layer, a)
        if a.ndim == 2:
            pairs = [(a.T, b.T)]
        else:
            pairs = [(a, b)] if "switch_mlp" in names[0] else list(zip(a, b, strict=True))
        for name, (down, up) in zip(names, pairs, strict=True):
            updates[name] = Update(down, adapter.scale * up)
            if updates[name].product().shape != tensors[name].shape:
                raise InputError(
                    f"The adapter's {layer} does not fit the base model's. "
                    "Give --model the model that it was trained on."
                )
    return updates


def _index(tensors: Tensors) -> LayerIndex:
    return LayerIndex(name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))


def _tensor_names(index: LayerIndex, layer: str, weight: mx.array) -> list[str]:
    """The checkpoint's tensors for a layer of the MLX model: one, or one for each expert."""
    found = [index.find(layer)]
    if found == [None] and weight.ndim == 3:
        found = [index.find(expert_path(layer, expert)) for expert in range(len(weight))]
    if None in found:
        raise InputError(
            f"The base model's files have no tensor for {layer}. Give --model the model that was "
            "trained; if it is that one, a copy made by mlx_lm.convert fuses with --format mlx."
        )
    return [f"{path}.weight" for path in found]


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantised(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization", "quantization_config")
    }
