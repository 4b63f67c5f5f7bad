"""A LoRA adapter, and its files in mlx-lm's format."""

import json
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from pmetal.files import write_atomically
from pmetal.models.layer_names import LayerIndex
from pmetal.models.tensors import write_tensors

WEIGHTS_FILE = "adapters.safetensors"
CONFIG_FILE = "adapter_config.json"


@dataclass(frozen=True)
class Adapter:
    """An adapted layer gives `linear(x) + scale * x @ lora_a @ lora_b`; `scale` is alpha / rank."""

    weights: dict[str, mx.array]  # "model.layers.0.self_attn.q_proj.lora_a" is [inputs, rank]
    scale: float

    @property
    def layers(self) -> list[str]:
        return [name.removesuffix(".lora_a") for name in self.weights if name.endswith(".lora_a")]

    @property
    def rank(self) -> int:
        first = self.weights[f"{self.layers[0]}.lora_a"]
        return first.shape[1]  # an expert layer's is [experts, rank, inputs]

    def renamed_for(self, model: nn.Module) -> "Adapter":
        """Returns the adapter with this model's layer paths, which differ between libraries."""
        paths = LayerIndex(path for path, _ in model.named_modules())
        weights = {
            f"{paths.find(layer) or layer}.{half}": self.weights[f"{layer}.{half}"]
            for layer in self.layers
            for half in ("lora_a", "lora_b")
        }
        return Adapter(weights, self.scale)


def write_adapter(folder: Path, adapter: Adapter, model: str, blocks: int) -> None:
    config = {
        "fine_tune_type": "lora",
        "model": model,
        "num_layers": blocks,
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,  # mlx-lm would apply it while generating, unless put in eval mode
            "keys": sorted(adapter.layers),  # whole paths, which mlx-lm and mlx-vlm both read
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / WEIGHTS_FILE, adapter.weights)
    write_atomically(folder / CONFIG_FILE, json.dumps(config, indent=2) + "\n")
