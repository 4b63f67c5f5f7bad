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
from pmetal.models.experts import JOINED, factors_of, joined_path
from pmetal.models.families import Family, family_of
from pmetal.models.layer_names import LayerIndex, expert_path
from pmetal.models.loading import QLORA, build_model, quantise_model
from pmetal.models.tensors import Tensors

_MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}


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
    if for_hub and is_mlx:
        tensors, config = layout.to_hub_layout(tensors, config), layout.hub_config(config)
    _settle_tied_head(tensors, config)
    updates = _updates(adapter, tensors, family_of(config)) if adapter else {}
    return Fusion(_unquantised(config), tensors, updates, is_mlx and not for_hub)


def _read(source: Path, config: dict[str, Any]) -> tuple[Tensors, bool]:
    """Returns the tensors, lazy and dequantised, and whether they are in MLX's layout."""
    files = hub.weight_files(source)
    tensors: Tensors = {}
    for file in files:
        tensors |= typing.cast(Tensors, mx.load(str(file)))
    overall = config.get("quantization") or {}
    if not overall and (foreign := config.get("quantization_config")):
        if (foreign.get("quant_method"), family_of(config).experts) != ("mxfp4", "interleaved"):
            raise InputError(
                f"The base model is quantised with {foreign.get('quant_method')}, which cannot be "
                "fused into. Use --format peft, or give its float original as --model."
            )
        # mlx-lm reads the Hub's gpt-oss only while it is in MXFP4, so it goes on in MLX's layout.
        tensors, overall = build_model(config).sanitize(tensors), _MXFP4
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
    names = _TensorNames(tensors, family_of(config))
    after = {path: module for path, module in model.named_modules() if "scales" in module}
    for name in {n for path in after.keys() - before for n in names.of(path, after[path].weight)}:
        parts = mx.quantize(tensors[name], QLORA["group_size"], QLORA["bits"])
        tensors[name] = _dequantised(*parts, **QLORA)


def _settle_tied_head(tensors: Tensors, config: dict[str, Any]) -> None:
    """Keeps either the saved head or tied embeddings, so that every library uses the same one."""
    if family_of(config).saved_head_wins and "lm_head.weight" in tensors:
        config["tie_word_embeddings"] = False
    elif config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)


def _updates(adapter: Adapter, tensors: Tensors, family: Family) -> dict[str, Update]:
    names, updates = _TensorNames(tensors, family), {}
    for layer, (a, b) in factors_of(adapter, family, joined=names.are_joined).items():
        found, b = names.of(layer, a), adapter.scale * b
        if a.ndim == 3 and names.are_joined and family.experts == "interleaved":
            a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        is_whole = tensors[found[0]].ndim == a.ndim
        pairs = [(a, b)] if is_whole else list(zip(a, b, strict=True))
        for name, (down, up) in zip(found, pairs, strict=True):
            updates[name] = Update(down, up)
            if updates[name].product().shape != tensors[name].shape:
                raise InputError(
                    f"The adapter's {layer} does not fit the base model's. "
                    "Give --model the model that it was trained on."
                )
    return updates


class _TensorNames:
    """Finds a checkpoint's tensors by the paths of the MLX model's layers."""

    def __init__(self, tensors: Tensors, family: Family) -> None:
        self._names = {n.removesuffix(".weight"): n for n in tensors if n.endswith(".weight")}
        endings = (f".experts.{JOINED}", ".experts.down_proj")
        joined = {name: name for name in tensors if family.experts and name.endswith(endings)}
        self._names |= joined
        self._index, self.are_joined = LayerIndex(self._names), bool(joined)

    def of(self, layer: str, weight: mx.array) -> list[str]:
        """One name, or one for each expert."""
        is_stacked = weight.ndim == 3
        found = [self._index.find(joined_path(layer) if is_stacked and self.are_joined else layer)]
        if found == [None] and is_stacked:
            found = [self._index.find(expert_path(layer, expert)) for expert in range(len(weight))]
        if None in found:
            raise InputError(
                f"The base model's files have no tensor for {layer}. Give --model the model that "
                "was trained; if it is that one, a copy made by mlx_lm.convert fuses with "
                "--format mlx."
            )
        return [self._names[path] for path in filter(None, found)]


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantised(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization", "quantization_config")
    }
