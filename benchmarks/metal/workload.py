"""The `mac` workload, and the models that it is run on."""

import json
import math
import statistics
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.utils import linear_to_lora_layers

from pmetal.config.sections import ModelSettings
from pmetal.models import loading, structure
from pmetal.models.config import text_config
from pmetal.models.policy import Policy
from pmetal.models.trial import Choice
from pmetal.records import Prompt

LORA_RANK, LORA_SCALE = 16, 2.0


@dataclass(frozen=True)
class Workload:
    """One step. The lengths are the quantiles of a log-normal distribution, cut at `max_tokens`."""

    prompts: int = 4
    group_size: int = 8
    prompt_tokens: int = 200
    median_tokens: int = 300
    sigma: float = 0.7
    max_tokens: int = 1024
    micro_batch_tokens: int = 2248  # a prompt and two completions at their limit

    @property
    def completions(self) -> int:
        return self.prompts * self.group_size

    @cached_property
    def lengths(self) -> list[int]:
        return self.shuffled(np.random.default_rng(0))

    def shuffled(self, random: np.random.Generator) -> list[int]:
        normal = statistics.NormalDist(math.log(self.median_tokens), self.sigma)
        logs = [normal.inv_cdf((n + 0.5) / self.completions) for n in range(self.completions)]
        return random.permutation([min(self.max_tokens, round(math.exp(x))) for x in logs]).tolist()

    def prompt(self, number: int) -> Prompt:
        return Prompt(
            tuple(np.random.default_rng(number).integers(2, 256, self.prompt_tokens).tolist()), ""
        )


@dataclass(frozen=True)
class Shape:
    """A model's architecture. It is built with random weights, or with none under a tracer."""

    name: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int = 8
    head_size: int = 128
    vocab: int = 151_936
    is_4bit: bool = False
    family: str = "qwen3"
    mlx_lm_host_s: float = 2.7e-3  # to build one decode pass: the least seen on an idle EPYC

    real_config: dict[str, object] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, name: str, config: dict[str, object], is_4bit: bool = False) -> "Shape":
        """A published model. The other sizes are not read, and only pmetal's own passes run."""
        layers = text_config(config)["num_hidden_layers"]
        return cls(name, layers, 0, 0, 0, is_4bit=is_4bit, real_config=config)

    @property
    def logit_cap(self) -> float | None:
        return text_config(self.config).get("final_logit_softcapping")

    @property
    def config(self) -> dict[str, object]:
        return self.real_config or {
            "model_type": self.family,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "tie_word_embeddings": True,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "max_position_embeddings": 40_960,
        }

    def policy(self, lora: bool = True) -> Policy:
        """Loads it as pmetal loads a checkpoint."""
        without_weights = partial(loading.load_model, strict=False)
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(loading, "load_model", without_weights),
            # A tracer computes no value, so it cannot make the trial or measure the head's cap.
            mock.patch.object(loading, "choose_path", lambda _: Choice("packed")),
            mock.patch.object(structure, "scale_and_cap", lambda _: (1.0, self.logit_cap)),
        ):
            Path(folder, "config.json").write_text(json.dumps(self.config))
            settings = ModelSettings(model=folder, dtype="bfloat16")
            policy = loading.load_policy(Path(folder), settings, self.is_4bit, longest=1)
        if lora:
            policy.add_lora(LORA_RANK, LORA_RANK * LORA_SCALE, None, seed=0)
        return policy

    def mlx_lm_model(self, lora: bool = True) -> nn.Module:
        """Builds it as mlx-lm does, with mlx-lm's LoRA layers."""
        model = loading.build_model(self.config)
        model.set_dtype(mx.bfloat16)
        if self.is_4bit:
            nn.quantize(model, group_size=64, bits=4)
        model.freeze()
        if lora:
            settings = {"rank": LORA_RANK, "scale": LORA_SCALE, "dropout": 0.0}
            linear_to_lora_layers(model, self.layers, settings)
        model.eval()
        mx.eval(model.parameters())
        return model


MAC = Workload()
QWEN3_06B = Shape("Qwen3-0.6B", layers=28, hidden=1024, mlp=3072, heads=16)
QWEN3_4B = Shape("Qwen3-4B", layers=36, hidden=2560, mlp=9728, heads=32, mlx_lm_host_s=2.8e-3)
QWEN3_4B_4BIT = replace(QWEN3_4B, name="Qwen3-4B-4bit", is_4bit=True)
SMOLLM2_360M = Shape(
    "SmolLM2-360M", 32, 960, 2560, 15, kv_heads=5, head_size=64, vocab=49_152, family="llama"
)
SMOLLM2_135M = replace(
    SMOLLM2_360M, name="SmolLM2-135M", layers=30, hidden=576, mlp=1536, heads=9, kv_heads=3
)
