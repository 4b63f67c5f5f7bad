"""Writes an adapter in PEFT's format, with the names that transformers gives the layers."""

import json
import logging
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.models.adapter import CONFIG_FILE, Adapter
from pmetal.models.adapter_import import PEFT_PREFIX, PEFT_WEIGHTS_FILE
from pmetal.models.experts import GATE, JOINED, UP, Factors, factors_of
from pmetal.models.families import family_of
from pmetal.models.layer_names import ending, experts_path, in_language_model
from pmetal.models.tensors import Tensors, write_tensors

logger = logging.getLogger(__name__)

_ROUTERS = ("mlp.gate", "mlp.router", "feed_forward.gate")  # no linear layers in transformers


def write_peft(
    folder: Path, adapter: Adapter, base: str, config: dict[str, Any], *, qlora: bool, vision: bool
) -> None:
    tensors, targets = to_peft(adapter, config, vision)
    if qlora or "quantization" in config:
        logger.warning(
            "The adapter was trained on quantised weights, but PEFT will apply it to unquantised "
            "ones. --format hf keeps the weights that it was trained on."
        )
    peft_config = {
        "peft_type": "LORA",
        "task_type": None if vision else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": _alpha(adapter, adapter.rank),
        "lora_dropout": 0.0,
        "bias": "none",
        **targets,
        "inference_mode": True,
    }
    write_tensors(folder / PEFT_WEIGHTS_FILE, tensors, "pt")
    (folder / CONFIG_FILE).write_text(json.dumps(peft_config, indent=2) + "\n")


def to_peft(
    adapter: Adapter, config: dict[str, Any], vision: bool = False
) -> tuple[Tensors, dict[str, Any]]:
    """Returns PEFT's tensors, and the keys of its config that say what they adapt."""
    family = family_of(config)
    blocks = family.vision_blocks if vision else family.text_blocks
    if blocks is None:
        raise InputError(
            f"pmetal does not know how transformers names the layers of {config['model_type']}. "
            "Use --format hf or mlx."
        )
    factors = {}
    for layer, pair in factors_of(adapter, family, joined=not family.peft_joins_experts).items():
        if not in_language_model(layer):
            raise InputError(f"{layer} is outside the language model. Use --format hf or mlx.")
        path = f"{blocks}.{ending(layer)}" if ending(layer)[0].isdigit() else ending(layer)
        parent, _, name = experts_path(path).rpartition(".")
        renamed = family.renamed_layers.get(name) if pair[0].ndim == 2 else None
        factors[f"{parent}.{renamed}" if renamed else experts_path(path)] = pair
    if family.peft_joins_experts:
        factors, targets = _for_each_expert(factors)
    else:
        factors, targets = _as_parameters(factors, adapter)
    tensors = {
        f"{PEFT_PREFIX}{path}.lora_{half}.weight": tensor
        for path, pair in factors.items()
        for half, tensor in zip("AB", pair, strict=True)
    }
    return tensors, targets


def _for_each_expert(factors: dict[str, Factors]) -> tuple[dict[str, Factors], dict[str, Any]]:
    """The form of transformers 4, which PEFT converts for transformers 5."""
    layers, experts = {}, set()
    for path, (a, b) in factors.items():
        parent, _, name = path.rpartition(".")
        if a.ndim == 2:
            layers[path] = a, b
        else:
            layers |= {f"{parent}.{n}.{name}": (a[n], b[n]) for n in range(len(a))}
            experts.add(name)
    if (GATE in experts) != (UP in experts):
        raise InputError(
            "transformers joins an expert's gate_proj and up_proj, so PEFT cannot adapt one "
            "alone. Use --format hf."
        )
    # PEFT converts only short names.
    targets = {path.rpartition(".")[2] if experts else path for path in factors}
    return layers, {"target_modules": sorted(targets)}


def _as_parameters(
    factors: dict[str, Factors], adapter: Adapter
) -> tuple[dict[str, Factors], dict[str, Any]]:
    """Names the experts and the routers in `target_parameters`, and the rest as modules."""
    layers, modules, parameters, ranks = {}, [], [], {}
    for path, (a, b) in sorted(factors.items()):
        if a.ndim == 2:
            layers[path] = a, b
            if path.endswith(_ROUTERS):
                parameters.append(f"{path}.weight")
            else:
                modules.append(path)
            continue
        parent, _, name = path.rpartition(".")
        # PEFT wraps the experts once for each parameter, and for `down_proj` last.
        is_inner = name == JOINED and f"{parent}.down_proj" in factors
        layers[parent + ".base_layer" * is_inner] = a.flatten(0, 1), b.transpose(1, 2, 0).flatten(1)
        parameters.append(path)
        if a.shape[1] != adapter.rank:
            ranks[path] = a.shape[1]
    others = {
        "target_parameters": parameters,
        "rank_pattern": ranks,
        "alpha_pattern": {path: _alpha(adapter, rank) for path, rank in ranks.items()},
    }
    return layers, {"target_modules": modules} | (others if parameters else {})


def _alpha(adapter: Adapter, rank: int) -> float:
    alpha = round(adapter.scale * rank, 9)
    return int(alpha) if alpha.is_integer() else alpha
