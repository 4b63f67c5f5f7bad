"""One float32 folder that every trainer loads, and the arithmetic that its shape implies."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3
from mlx_lm.utils import load_model

from benchmarks.trainers.job import LORA_RANK

QWEN3_4_LAYERS: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Weights:
    """The counts are of parameters."""

    folder: Path
    total: int
    blocks: int  # in their linear layers
    head: int
    lora: int

    @property
    def gb(self) -> float:
        return 4 * self.total / 1e9

    def step_flops(self, prompt_tokens: float, completion_tokens: float, reference: bool) -> float:
        """A step's products with weights, when each pass runs a prompt once for its group.

        The passes are sampling, the reference, forward and backward. Only the adapter needs
        weight gradients, and the reference does without it. Attention is left out.
        """
        positions = prompt_tokens + completion_tokens
        one_pass = 2 * (self.blocks * positions + self.head * completion_tokens)
        return (3 + reference) * one_pass + 4 * 2 * self.lora * positions


def stage(source: Path, folder: Path, random_qwen3: bool) -> Weights:
    """Copies `source` as float32, or gives its tokenizer to random weights of Qwen3's shape."""
    config = json.loads((source / "config.json").read_text())
    if "quantization" in config or "quantization_config" in config:
        raise RuntimeError("The model is quantised, and the trainers are compared in float32.")
    if random_qwen3:
        config = QWEN3_4_LAYERS | {k: v for k, v in config.items() if k.endswith("_token_id")}
        mx.random.seed(0)
        model = qwen3.Model(qwen3.ModelArgs.from_dict(config))
    else:
        model, _ = load_model(source, lazy=True)
    model.set_dtype(mx.float32)
    tensors = dict(tree_flatten(model.parameters()))

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in source.iterdir():
        if file.suffix in {".json", ".txt", ".jinja", ".model"} and "safetensors" not in file.name:
            shutil.copyfile(file, folder / file.name)
    config.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})

    modules = [module for block in model.layers for module in block.modules()]
    linear = [module.weight for module in modules if isinstance(module, nn.Linear)]
    return Weights(
        folder,
        total=sum(tensor.size for tensor in tensors.values()),
        blocks=sum(weight.size for weight in linear),
        head=config["vocab_size"] * config["hidden_size"],
        lora=sum(LORA_RANK * sum(weight.shape) for weight in linear),
    )
