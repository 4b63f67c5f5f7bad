"""Reads a model's sizes from its config.json alone, so that planning needs no weights."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models.building import build_model
from pmetal.models.config import Config, mlx_config, text_config
from pmetal.models.corrections import correct_model, limited_to
from pmetal.models.families import has_gelu
from pmetal.models.files import read_config
from pmetal.models.loading import LOAD_ERRORS, QLORA, check_rope_is_read
from pmetal.models.lora import LoRAState, target_layers
from pmetal.models.packed import PackedModel
from pmetal.models.structure import Structure
from pmetal.models.trial import choose_path
from pmetal.ops import device
from pmetal.ops.kv_format import group_size
from pmetal.ops.scoring import Scoring

_BITS_OF_METHOD = {"mxfp4": 4, "mxfp8": 8, "modelopt": 4, "compressed-tensors": 4}
_GROUP_OF_MODE = {"affine": 64, "nvfp4": 16}


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    head_size: int
    kv: int  # the numbers in one token's keys and values
    has_kv: bool  # if not, it reads an earlier layer's
    scoring: Scoring


_Mixers = tuple[tuple[AttentionShape, ...], int, tuple[int, ...] | None]  # of a BlockShape


@dataclass(frozen=True)
class BlockShape:
    """The sizes of one decoder block. `inputs` and `outputs` count numbers for each token."""

    inputs: int  # the numbers that its linear layers read
    outputs: int  # the numbers that they write
    linears: int
    attention: tuple[AttentionShape, ...]
    state_bytes: int  # its recurrent state, for a whole sequence
    delta_heads: tuple[int, ...] | None  # the delta rule's state: heads, value size, key size


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a language model that decide how much memory it needs."""

    width: int  # bytes of a float, in the type that will run
    hidden: int
    vocab: int
    blocks: tuple[BlockShape, ...]
    parameters: int
    largest_tensor: int  # in parameters
    weight_bytes: int
    loading_bytes: int  # the largest float tensor, as it is read to be quantised
    lora_parameters: int  # for each unit of rank
    is_quantised: bool
    is_packed: bool  # if not, it takes the fallback path
    has_gelu: bool
    widens_adapter: bool  # the adapter is float32 in a 16-bit model, so it copies its inputs

    @classmethod
    def read(
        cls,
        folder: Path,
        settings: ModelSettings,
        quantise: bool = False,
        vlm: bool = False,
        lora_targets: str | None = None,
        longest: int | None = None,
    ) -> "ModelShape":
        config = mlx_config(read_config(folder), settings.model)
        model = _build(folder, config, settings, vlm)
        text = getattr(model, "language_model", model)
        shape = text_config(config) | vars(getattr(text, "args", text))
        config = limited_to(config, longest)
        is_packed, structure = vlm or choose_path(config).path == "packed", None
        if is_packed and not vlm:
            correct_model(model, config)
            structure = PackedModel(model, LoRAState()).structure
        if config.get("tie_word_embeddings", shape.get("tie_word_embeddings")):
            text.pop("lm_head", None)  # some families build one, and drop it as they load

        modules = dict(model.named_modules())
        embeddings = [m.weight.shape for m in modules.values() if isinstance(m, nn.Embedding)]
        # Of two that are as long, the wider has an input for each layer.
        vocab, hidden = max(embeddings, key=lambda size: (size[0], -size[1]), default=(0, 0))
        vocab, hidden = vocab or shape.get("vocab_size", 0), hidden or shape.get("hidden_size", 0)
        experts = _first(shape, "num_experts_per_tok", "moe_top_k", "top_k_experts") or 2
        dtype = _dtype(config, settings.dtype)
        width = 2 if "16" in dtype else 4
        stored_width = 2 if "16" in _stored_dtype(config) else 4
        quantise = quantise and not _quantisation(config)
        has_experts = any(isinstance(module, SwitchLinear) for module in modules.values())
        scheme = _quantisation(config) or (QLORA if quantise else {})
        tensors = {name: x.size for name, x in dict(tree_flatten(model.parameters())).items()}
        packed = {
            f"{path}.weight": _quantised_bytes(path, m, scheme, width)
            for path, m in modules.items()
        }
        adapted = target_layers(model, model.layers, lora_targets)
        blocks = (
            BlockShape(
                *_linear_sizes(block, experts),
                *(_found(structure, n, width) if structure else _guessed(block, shape, hidden)),
            )
            for n, block in enumerate(model.layers)
        )
        return cls(
            *(width, hidden, vocab, tuple(blocks)),
            parameters=sum(tensors.values()),
            largest_tensor=max(tensors.values()),
            weight_bytes=int(sum(n * (packed.get(name) or width) for name, n in tensors.items())),
            loading_bytes=stored_width * max(tensors.values()) if quantise else 0,
            lora_parameters=sum(_lora_parameters(modules[path].weight) for path in adapted),
            is_quantised=bool(scheme),
            is_packed=is_packed,
            has_gelu=has_gelu(config),
            widens_adapter=dtype == "float16" or (width == 2 and has_experts),
        )

    @property
    def attention(self) -> list[AttentionShape]:
        return [layer for block in self.blocks for layer in block.attention]

    @property
    def state_bytes(self) -> int:
        return sum(block.state_bytes for block in self.blocks)

    def kv_bytes(self, bits: int | None = None) -> dict[int | None, float]:
        """The KV cache's bytes for one token, by the layers' sliding window."""
        sizes: dict[int | None, float] = defaultdict(float)
        for layer in self.attention:
            factors = 2 * self.width / group_size(layer.head_size)  # a scale and a bias
            each = bits / 8 + factors if bits and self.is_packed else self.width
            sizes[layer.scoring.window] += layer.has_kv * layer.kv * each
        return dict(sizes)


@dataclass(frozen=True)
class VisionShape:
    """The sizes of a frozen vision encoder and its projector, which read one image at a time."""

    weight_bytes: int
    pass_bytes: int

    @classmethod
    def read(cls, folder: Path, text: ModelShape, image_size: int) -> "VisionShape":
        config = mlx_config(read_config(folder))
        if not (shape := config.get("vision_config")):
            return cls(0, 0)  # loading refuses a text model
        hidden = _first(shape, "embed_dim", "hidden_size") or 1152
        inner = _first(shape, "intermediate_size") or int(hidden * shape.get("mlp_ratio", 4))
        depth = _first(shape, "depth", "num_hidden_layers") or 12
        heads = _first(shape, "num_heads", "num_attention_heads") or 16
        matrices = 3 if shape.get("hidden_act") == "silu" else 2
        merged = hidden * (_first(shape, "spatial_merge_size") or 1) ** 2
        projector = merged * (merged + text.hidden * config.get("scale_factor", 1) ** 2)
        projectors = 1 + len(shape.get("deepstack_visual_indexes") or ())
        parameters = depth * hidden * (4 * hidden + matrices * inner) + projectors * projector
        side = (_first(shape, "image_size") or image_size) // (_first(shape, "patch_size") or 14)
        numbers = side**2 * (16 * hidden + 6 * inner + 3 * heads * side**2)
        return cls(parameters * text.width, numbers * text.width)


def _build(folder: Path, config: Config, settings: ModelSettings, vlm: bool) -> nn.Module:
    try:
        if "model_file" in config:
            options = {"model_config": config, "trust_remote_code": settings.trust_remote_code}
            return load_model(folder, lazy=True, strict=False, **options)[0]
        try:
            model = build_model(config)
        except ValueError:
            if not (vlm and "text_config" in config):
                raise
            # mlx-lm does not know this vision model, but it knows the language model inside it.
            return build_model({"model_type": "llama"} | config["text_config"])
    except LOAD_ERRORS as error:
        remedy = "Add --vlm, or choose" if "vision_config" in config and not vlm else "Choose"
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"mlx-lm cannot load {settings.model}: {reason} "
            f"{remedy} a causal language model that it supports."
        ) from None
    check_rope_is_read(model, config, settings.model)
    return model


def _first(shape: Config, *names: str) -> int | None:
    return next((shape[name] for name in names if isinstance(shape.get(name), int)), None)


def _dtype(config: Config, asked: str) -> str:
    if asked != "auto":
        return asked
    return _stored_dtype(config) if device.on_gpu() else "float32"


def _stored_dtype(config: Config) -> str:
    shapes = config, text_config(config)
    stored = (shape.get(key) for shape in shapes for key in ("dtype", "torch_dtype"))
    return str(next(filter(None, stored), "float32"))


def _quantisation(config: Config) -> Config:
    """The bits and group size, with any overrides by layer path. Empty for a float model."""
    shape = text_config(config)
    scheme = shape.get("quantization") or shape.get("quantization_config") or {}
    bits = scheme.get("bits") or _BITS_OF_METHOD.get(scheme.get("quant_method", ""))
    return scheme | {"bits": bits} if bits else {}


def _quantised_bytes(path: str, module: nn.Module, scheme: Config, width: int) -> float | None:
    """The bytes for each parameter of a quantised layer. None if the layer is not quantised."""
    own = scheme.get(path, True)
    if not (scheme and own and hasattr(module, "to_quantized")):
        return None
    scheme = scheme | own if isinstance(own, dict) else scheme
    # mlx-lm's mixed recipes store null for the mode's default group size.
    group = scheme.get("group_size") or _GROUP_OF_MODE.get(scheme.get("mode", ""), 32)
    if module.weight.shape[-1] % group:
        return None
    return (scheme["bits"] or 4) / 8 + 2 * width / group


def _lora_parameters(weight: mx.array) -> int:
    *_, outputs, inputs = weight.shape
    return weight.size // (outputs * inputs) * (outputs + inputs)


def _linear_sizes(block: nn.Module, experts: int) -> tuple[int, int, int]:
    inputs = outputs = linears = 0
    for layer in block.modules():
        if isinstance(layer, nn.Linear | SwitchLinear):
            uses = experts if isinstance(layer, SwitchLinear) else 1
            outputs += uses * layer.weight.shape[-2]
            inputs += uses * layer.weight.shape[-1]
            linears += uses
    return inputs, outputs, linears


def _found(structure: Structure, block: int, width: int) -> _Mixers:
    attention = tuple(
        AttentionShape(
            x.heads, x.key_size, x.kv_heads * (x.key_size + x.value_size), x.has_kv, x.scoring
        )
        for x in structure.attention
        if x.block == block
    )
    shapes = [layer.shape for layer in structure.recurrent if layer.block == block]
    # The delta rule's state has three axes and is float32. A convolution's has the model's type.
    state_bytes = sum(math.prod(shape) * (4 if len(shape) == 3 else width) for shape in shapes)
    return attention, state_bytes, next((shape for shape in shapes if len(shape) == 3), None)


def _guessed(block: nn.Module, shape: Config, hidden: int) -> _Mixers:
    """For a model that is not packed, or has a vision tower, from the usual keys of a config."""
    mixer = block.get("linear_attn")
    if all(hasattr(mixer, name) for name in ("num_v_heads", "head_k_dim", "head_v_dim")):
        state = mixer.num_v_heads, mixer.head_v_dim, mixer.head_k_dim
        return (), 4 * math.prod(state), state
    heads = _first(shape, "num_attention_heads", "n_head", "n_heads") or max(1, hidden // 64)
    head_size = _first(shape, "head_dim") or hidden // heads
    kv = 2 * (_first(shape, "num_key_value_heads") or heads) * head_size
    return (AttentionShape(heads, head_size, kv, True, Scoring(1.0)),), 0, None
