"""Undoes what mlx-lm's `sanitize` does to a checkpoint, and writes the shards."""

import json
import logging
from pathlib import Path
from typing import Any

import mlx.core as mx

from pmetal.errors import InputError
from pmetal.models.experts import GATE, UP, join_outputs, joined_path
from pmetal.models.families import Family, family_of
from pmetal.models.files import INDEX_FILE
from pmetal.models.layer_names import expert_path, experts_path, in_language_model
from pmetal.models.tensors import Tensors

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 * 2**30  # also about the most that is in memory at once


def to_hub_layout(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    """The result goes with `hub_config(config)`."""
    family = family_of(config)
    if family.hub_layout is None:
        raise InputError(
            f"These {config['model_type']} weights are in MLX's layout, and the way back to the "
            "Hub's is not known for that family. Use --format mlx."
        )
    if not all(map(in_language_model, tensors)):
        logger.warning("The export is for text: it leaves out the base model's vision tower.")
    result = {}
    for name in filter(in_language_model, tensors):
        tensor = tensors[name]
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            tensor = tensor.swapaxes(1, 2)
        elif family.offset_norms and _is_offset_norm(name):
            tensor = tensor - 1
        if family.hub_layout == "qwen3_5":
            name = name.replace("language_model.model.", "model.language_model.")
        name = ".".join(family.renamed_layers.get(part, part) for part in name.split("."))
        result[name.removeprefix("language_model.")] = tensor
    return _unstacked(result) if family.experts == "separate" else _joined(result, family)


def hub_config(config: dict[str, Any]) -> dict[str, Any]:
    if (family := family_of(config)).hub_layout != "text_model":
        return config
    tokens = ("bos_token_id", "eos_token_id", "pad_token_id")
    outer = {key: config[key] for key in tokens if config.get(key) is not None}
    kind = family.text_type or f"{config['model_type']}_text"
    return (
        config["text_config"] | outer | {"model_type": kind, "architectures": [family.text_class]}
    )


def round_norms_as_loaded(tensors: Tensors) -> Tensors:
    """mlx-lm adds 1 to Qwen3.5's norms in their stored type, so training saw them rounded."""
    names = filter(_is_offset_norm, filter(in_language_model, tensors))
    rounded = {name: (tensors[name] + 1).astype(mx.float32) - 1 for name in names}
    return tensors | rounded


def plan_shards(tensors: Tensors) -> dict[str, list[str]]:
    """Divides the tensors among files. Returns each file's name, with its tensors' names."""
    shards: list[list[str]] = []
    room = 0
    for name in sorted(tensors):
        if tensors[name].nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= tensors[name].nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def write_index(folder: Path, shards: dict[str, list[str]], size: int) -> None:
    if len(shards) > 1:
        places = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _unstacked(tensors: Tensors) -> Tensors:
    result: Tensors = {}
    for name, tensor in tensors.items():
        if "switch_mlp" in name:
            result |= {expert_path(name, expert): tensor[expert] for expert in range(len(tensor))}
        else:
            result[name] = tensor
    return result


def _joined(tensors: Tensors, family: Family) -> Tensors:
    result = {experts_path(name): tensor for name, tensor in tensors.items()}
    for name in [name for name in result if ".experts." in name and f".{UP}." not in name]:
        layer, _, part = name.rpartition(".")
        tensor = result.pop(name)
        if layer.endswith(GATE):
            tensor = join_outputs(tensor, result.pop(name.replace(GATE, UP)), family)
        if part == "bias":
            result[f"{joined_path(layer)}_bias"] = tensor
        else:
            is_transposed = family.experts == "interleaved"
            result[joined_path(layer)] = tensor.swapaxes(1, 2) if is_transposed else tensor
    return result


def _is_offset_norm(name: str) -> bool:
    """Whether this is a Qwen3.5 norm, which the Hub's checkpoints store as its weight minus 1."""
    return name.endswith("norm.weight") and "linear_attn.norm" not in name
