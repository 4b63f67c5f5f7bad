"""Writes an adapter in PEFT's format, with the names that transformers gives the layers."""

import json
import logging
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.models.adapter import CONFIG_FILE, Adapter
from pmetal.models.adapter_import import PEFT_PREFIX, PEFT_WEIGHTS_FILE
from pmetal.models.families import family_of
from pmetal.models.layer_names import ending, expert_path, in_language_model
from pmetal.models.tensors import write_tensors

logger = logging.getLogger(__name__)


def write_peft(
    folder: Path, adapter: Adapter, base: str, config: dict[str, Any], *, qlora: bool, vision: bool
) -> None:
    blocks = family_of(config).vision_blocks if vision else family_of(config).text_blocks
    if blocks is None:
        raise InputError(
            f"pmetal does not know how transformers names the layers of {config['model_type']}. "
            "Use --format hf or mlx."
        )
    if qlora or "quantization" in config:
        logger.warning(
            "The adapter was trained on quantised weights, but PEFT will apply it to unquantised "
            "ones. --format hf keeps the weights that it was trained on."
        )

    tensors, targets = {}, set()
    for layer in adapter.layers:
        if not in_language_model(layer):
            raise InputError(f"{layer} is outside the language model. Use --format hf or mlx.")
        path = f"{blocks}.{ending(layer)}" if ending(layer)[0].isdigit() else ending(layer)
        a, b = adapter.weights[f"{layer}.lora_a"], adapter.weights[f"{layer}.lora_b"]
        pairs = {path: (a.T, b.T)}
        if a.ndim == 3:
            pairs = {expert_path(path, e): (a[e], b[e]) for e in range(len(a))}
        for name, pair in pairs.items():
            tensors[f"{PEFT_PREFIX}{name}.lora_A.weight"] = pair[0]
            tensors[f"{PEFT_PREFIX}{name}.lora_B.weight"] = pair[1]
        targets.add(path)
    if experts := {path.rpartition(".")[2] for path in targets if "switch_mlp" in path}:
        if ("gate_proj" in experts) != ("up_proj" in experts):
            raise InputError(
                "transformers joins an expert's gate_proj and up_proj, so PEFT cannot adapt one "
                "alone. Use --format hf."
            )
        targets = {path.rpartition(".")[2] for path in targets}  # PEFT converts only short names

    alpha = round(adapter.scale * adapter.rank, 9)
    peft_config = {
        "peft_type": "LORA",
        "task_type": None if vision else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets),
        "inference_mode": True,
    }
    write_tensors(folder / PEFT_WEIGHTS_FILE, tensors, "pt")
    (folder / CONFIG_FILE).write_text(json.dumps(peft_config, indent=2) + "\n")
