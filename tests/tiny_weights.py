"""Random weights for the tiny checkpoints, named and shaped as the Hub's real ones are."""

import re

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from pmetal.models.loading import build_model

_OFFSET_NORMS = ("gemma2", "gemma3", "qwen3_5")  # they store a norm's distance from 1
_NEAR_ONE = ("linear_attn.norm", "layer_scalar", "router.scale", "per_expert_scale", "sinks")


def random_weights(config, dtype, seed):
    family, generator = config["model_type"], np.random.default_rng(seed)
    weights = {
        name: mx.array(_draw(family, name, parameter.shape, generator)).astype(dtype)
        for name, parameter in tree_flatten(build_model(config).parameters())
        if not (name.endswith("lm_head.weight") and config["tie_word_embeddings"])
    }
    for name, shape in _unused_shapes(config).items():
        weights[name] = mx.array(generator.standard_normal(shape, dtype=np.float32)).astype(dtype)
    if family not in ("gemma3", "mistral3"):  # these keep the names of transformers 4
        weights = _renamed(weights, r"^language_model\.model\.", "model.language_model.")
        weights = _renamed(weights, r"^language_model\.", "")
    if family == "gpt_oss":
        return _interleaved_experts(weights, "quantization_config" in config)
    if family in ("qwen3_5_moe", "gemma4", "gemma4_text"):
        return _fused_experts(weights)
    weights = _separate_experts(weights)
    if family == "lfm2_moe":
        for ours, theirs in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
            weights = _renamed(weights, ours, theirs)
    return weights


def _draw(family, name, shape, generator):
    value = generator.standard_normal(shape, dtype=np.float32)
    if re.search(r"conv(1d)?\.weight", name):
        return np.ascontiguousarray(0.5 * value.swapaxes(1, 2))
    if value.ndim == 1:
        is_plain_norm = "norm" in name and not family.startswith(_OFFSET_NORMS)
        near_one = is_plain_norm or any(part in name for part in _NEAR_ONE)
        value = 0.1 * value + float(near_one) - 2.0 * ("A_log" in name)
        # Gemma 4 leaves the scaling of its attention scores to this norm.
        return value * 0.2 if family.startswith("gemma4") and "q_norm" in name else value
    if "embed_tokens" in name:
        value *= 0.02 if family.startswith("gemma") else 0.1  # Gemma scales them up by 8
        return value
    value *= value.shape[-1] ** -0.5
    if family == "gpt_oss" and "experts" in name:  # so that the SwiGLU's clamp at 7 is reached
        value *= 1 / 16 if "down_proj" in name else 4
    return value


def _unused_shapes(config):
    """Tensors that mlx-lm drops: a vision tower's, or the keys of a layer that shares another's."""
    text = config.get("text_config", config)
    hidden, square, row = text["hidden_size"], (16, 16), (16,)
    if config["model_type"] == "gemma3":
        linears = ("q_proj", "k_proj", "v_proj", "out_proj")
        block = dict.fromkeys([*(f"self_attn.{n}" for n in linears), "mlp.fc1", "mlp.fc2"], square)
        block |= {"layer_norm1": row, "layer_norm2": row}
        tower = {f"encoder.layers.0.{name}": shape for name, shape in block.items()}
        tower |= {"embeddings.patch_embedding": (16, 3, 2, 2), "post_layernorm": row}
        shapes = {f"{name}.weight": shape for name, shape in tower.items()}
        shapes |= {f"{name}.bias": row for name in tower}
        shapes["embeddings.position_embedding.weight"] = square
        return _renamed(shapes, "^", "vision_tower.vision_model.") | {
            "multi_modal_projector.mm_input_projection_weight": (16, hidden),
            "multi_modal_projector.mm_soft_emb_norm.weight": row,
        }
    if config["model_type"] == "mistral3":
        block = {f"attention.{letter}_proj": square for letter in "qkvo"}
        block |= {f"feed_forward.{name}_proj": square for name in ("gate", "up", "down")}
        block |= {"attention_norm": row, "ffn_norm": row}
        tower = _renamed(block, "^", "transformer.layers.0.")
        tower |= {"patch_conv": (16, 3, 2, 2), "ln_pre": row}
        projector = {"norm": row, "patch_merger.merging_layer": (16, 64)}
        projector |= {"linear_1": (hidden, 16), "linear_2": (hidden, hidden)}
        shapes = _renamed(tower, "^", "vision_tower.")
        return _renamed(shapes | _renamed(projector, "^", "multi_modal_projector."), "$", ".weight")
    if config["model_type"] == "gemma4" and text["num_kv_shared_layers"]:
        last = f"model.language_model.layers.{text['num_hidden_layers'] - 1}"
        return {f"{last}.self_attn.k_proj.weight": (text["global_head_dim"], hidden)}
    return {}


def _renamed(weights, pattern, replacement):
    return {re.sub(pattern, replacement, name): value for name, value in weights.items()}


def _separate_experts(weights):
    for name in [name for name in weights if "switch_mlp" in name]:
        for expert, part in enumerate(weights.pop(name)):
            weights[name.replace("switch_mlp", f"experts.{expert}")] = part
    return weights


def _fused_experts(weights):
    """(experts, outputs, inputs), with the gate's rows before the up projection's."""
    weights = _renamed(weights, r"(switch_mlp|experts\.switch_glu)\.(\w+)\.weight", r"experts.\2")
    for gate in [name for name in weights if name.endswith("experts.gate_proj")]:
        parts = [weights.pop(gate), weights.pop(gate.replace("gate_proj", "up_proj"))]
        weights[gate.replace("gate_proj", "gate_up_proj")] = mx.concatenate(parts, axis=1)
    return weights


def _interleaved_experts(weights, is_mxfp4):
    """gpt-oss alternates the gate's outputs with the up projection's."""
    for gate in [name for name in weights if "experts.gate_proj" in name]:
        parts = [weights.pop(gate), weights.pop(gate.replace("gate_proj", "up_proj"))]
        weights[gate.replace("gate_proj", "gate_up_proj")] = mx.stack(parts, axis=2).flatten(1, 2)
    weights = _renamed(weights, r"(experts\.\w+)\.bias", r"\1_bias")
    for name in [name for name in weights if "experts" in name and name.endswith(".weight")]:
        value, stem = weights.pop(name), name.removesuffix(".weight")
        if is_mxfp4:
            packed, scales = mx.quantize(value, mode="mxfp4", stream=mx.cpu)
            weights[f"{stem}_blocks"] = packed.view(mx.uint8).reshape(*scales.shape, 16)
            weights[f"{stem}_scales"] = scales
        else:
            weights[stem] = value.swapaxes(1, 2)
    return weights
