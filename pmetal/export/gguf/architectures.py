"""Translates a model's config into GGUF's keys, and refuses what llama.cpp would compute otherwise.

llama.cpp fixes in its code some things that a config can vary. Those are checked here.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx
from gguf import MODEL_ARCH, GGUFWriter, RopeScalingType

from pmetal.export.gguf import refusal
from pmetal.models.config import (
    FULL,
    ORIGINAL_CONTEXT,
    SLIDING,
    Config,
    layer_ropes,
    layer_windows,
    text_config,
)
from pmetal.models.families import Choices, is_verified

_ROPE_TYPES = ("default", "linear", "yarn")
_NO_BIAS: Choices = {"attention_bias": (False, None), "mlp_bias": (False, None)}
# llama.cpp works these out from `factor`, as transformers does when they are absent.
_YARN_DEFAULTS: Choices = {
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), (None,)),
    "beta_fast": (32, None),
    "beta_slow": (1, None),
    "truncate": (True,),
}


@dataclass(frozen=True)
class Architecture:
    id: MODEL_ARCH
    # Checks and writes what only this architecture has, from the language model's config.
    describe: Callable[[GGUFWriter, Config], None] = lambda writer, text: None
    supports: Choices = field(default_factory=dict)
    rope_types: tuple[str, ...] = _ROPE_TYPES
    yarn_supports: Choices = field(default_factory=dict)  # in place of those defaults
    has_windows: bool = False
    rotates_neighbours: bool = False  # RoPE pairs dimension 2i with 2i + 1, and not with i + half
    offset_norms: bool = False  # mlx-lm adds 1 to each norm's weight as it runs


def architecture_of(config: Config) -> Architecture:
    """`config` is a result of `mlx_config`."""
    family = config["model_type"]
    if family not in ARCHITECTURES or not is_verified(config):
        raise refusal(f"pmetal has no GGUF layout for this {family} model")
    architecture, text = ARCHITECTURES[family], text_config(config)
    _check(text, architecture.supports)
    if any(layer_windows(config)) and not architecture.has_windows:
        _check(text, {"sliding_window": (None,)})
    for kind, rope in _ropes(text).items():
        _check(rope, {"rope_type": ("default",) if kind == SLIDING else architecture.rope_types})
        if rope["rope_type"] == "yarn":
            _check(rope, {**_YARN_DEFAULTS, **architecture.yarn_supports})
    return architecture


def write_hyperparameters(writer: GGUFWriter, architecture: Architecture, config: Config) -> None:
    text = text_config(config)
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_vocab_size(text["vocab_size"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])

    rope, head_dim = _ropes(text)[FULL], _full_head_dim(text)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor") or 1
    writer.add_rope_dimension_count(int(head_dim * share))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope[ORIGINAL_CONTEXT])

    if architecture.id != MODEL_ARCH.GEMMA4:  # whose layers differ in these
        writer.add_head_count_kv(text["num_key_value_heads"])
        writer.add_feed_forward_length(text.get("intermediate_size") or 0)
    architecture.describe(writer, text)


def rope_divisors(config: Config) -> mx.array | None:
    """What each of RoPE's frequencies is divided by, for the types that GGUF has no keys for."""
    text = text_config(config)
    rope, pairs = _ropes(text)[FULL], _full_head_dim(text) // 2
    if rope["rope_type"] == "proportional":  # the later pairs do not turn
        turning = int(pairs * rope.get("partial_rotary_factor", 1))
        return mx.where(mx.arange(pairs) < turning, rope.get("factor") or 1.0, 1e30)
    if rope["rope_type"] != "llama3":
        return None
    turns = rope[ORIGINAL_CONTEXT] / (math.tau * rope["rope_theta"] ** (mx.arange(pairs) / pairs))
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled = mx.clip((turns - low) / (high - low), 0, 1)
    return 1 / ((1 - unscaled) / rope["factor"] + unscaled)


def _ropes(text: Config) -> dict[str, Config]:
    """The RoPE settings of the layers with full attention, and of any sliding layers' own."""
    parameters = text["rope_parameters"]
    return parameters if FULL in parameters else {FULL: layer_ropes(text)[0]}


def _full_head_dim(text: Config) -> int:
    return text.get("global_head_dim") or text["head_dim"]


def _check(settings: Config, choices: Choices) -> None:
    for key, allowed in choices.items():
        if key in settings and settings[key] not in allowed:
            shown = json.dumps(settings[key])
            raise refusal(f"llama.cpp would not follow {key} = {shown:.200} in the model's config")


def _smollm3(writer: GGUFWriter, text: Config) -> None:
    every_fourth = [int(n % 4 != 3) for n in range(text["num_hidden_layers"])]
    _check(text, {"no_rope_layers": (every_fourth,)})


def _ministral3(writer: GGUFWriter, text: Config) -> None:
    rope = text["rope_parameters"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])


def _experts(writer: GGUFWriter, text: Config) -> None:
    writer.add_expert_count(text["num_experts"])
    writer.add_expert_used_count(text.get("top_k_experts") or text["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(text["moe_intermediate_size"])


def _qwen3_5(writer: GGUFWriter, text: Config) -> None:
    _check(text, {"linear_value_head_dim": (text["linear_key_head_dim"],)})
    writer.add_full_attention_interval(text["full_attention_interval"])
    writer.add_ssm_conv_kernel(text["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(text["linear_key_head_dim"])
    writer.add_ssm_group_count(text["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(text["linear_num_value_heads"])
    writer.add_ssm_inner_size(text["linear_num_value_heads"] * text["linear_value_head_dim"])
    sections = text["rope_parameters"].get("mrope_section") or (11, 11, 10)
    writer.add_rope_dimension_sections([*sections, 0])


def _qwen3_5_moe(writer: GGUFWriter, text: Config) -> None:
    _qwen3_5(writer, text)
    _experts(writer, text)
    writer.add_expert_shared_feed_forward_length(text["shared_expert_intermediate_size"])


def _windows(writer: GGUFWriter, text: Config) -> None:
    writer.add_sliding_window(text["sliding_window"])
    writer.add_rope_freq_base_swa(_ropes(text)[SLIDING]["rope_theta"])


def _gemma3(writer: GGUFWriter, text: Config) -> None:
    is_27b = text["num_hidden_layers"] == 62
    scalar = text["hidden_size"] // text["num_attention_heads"] if is_27b else text["head_dim"]
    _check(text, {"query_pre_attn_scalar": (scalar,)})
    _windows(writer, text)
    if text["sliding_window_pattern"] != 6:  # the default. Ollama reads this key only as a list
        writer.add_sliding_window_pattern(text["sliding_window_pattern"])


def _gemma4(writer: GGUFWriter, text: Config) -> None:
    kinds, shared = text["layer_types"], text["num_kv_shared_layers"]
    own = len(kinds) - shared
    if shared and kinds[max(0, own - 2) : own] != [SLIDING, FULL]:  # whose KV the others read
        _check(text, {"num_kv_shared_layers": (0,)})
    if text["hidden_size_per_layer_input"]:
        _check(text, {"vocab_size_per_layer_input": (text["vocab_size"],)})
    _windows(writer, text)
    writer.add_sliding_window_pattern([kind == SLIDING for kind in kinds])
    writer.add_shared_kv_layers(shared)
    writer.add_key_length_swa(text["head_dim"])
    writer.add_value_length_swa(text["head_dim"])
    writer.add_rope_dimension_count_swa(text["head_dim"])
    writer.add_embedding_length_per_layer_input(text["hidden_size_per_layer_input"] or 0)
    writer.add_final_logit_softcapping(text["final_logit_softcapping"] or 0.0)

    heads = text["num_key_value_heads"]
    full_heads = (text["attention_k_eq_v"] and text["num_global_key_value_heads"]) or heads
    writer.add_head_count_kv([full_heads if kind == FULL else heads for kind in kinds])
    width = text["intermediate_size"]
    shared_width = 2 * width if text["use_double_wide_mlp"] else width
    writer.add_feed_forward_length([width] * own + [shared_width] * shared)
    if text["enable_moe_block"]:
        _experts(writer, text)


_LLAMA = Architecture(
    MODEL_ARCH.LLAMA, rope_types=(*_ROPE_TYPES, "llama3"), rotates_neighbours=True
)
_MINISTRAL3 = Architecture(
    MODEL_ARCH.MISTRAL3,
    _ministral3,
    rope_types=("yarn",),
    yarn_supports=dict.fromkeys(("mscale", "mscale_all_dim"), (1, None)),
    rotates_neighbours=True,
)
_GEMMA3 = Architecture(
    MODEL_ARCH.GEMMA3,
    _gemma3,
    rope_types=("default", "linear"),
    has_windows=True,
    offset_norms=True,
)
_GEMMA4 = Architecture(MODEL_ARCH.GEMMA4, _gemma4, rope_types=("proportional",), has_windows=True)
_EVERY_LAYER_ROUTES: Choices = {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)}

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3,
    "smollm3": Architecture(MODEL_ARCH.SMOLLM3, _smollm3, _NO_BIAS, rotates_neighbours=True),
    "qwen2": Architecture(MODEL_ARCH.QWEN2),
    "qwen3": Architecture(MODEL_ARCH.QWEN3),
    "qwen3_moe": Architecture(
        MODEL_ARCH.QWEN3MOE, _experts, {**_EVERY_LAYER_ROUTES, "norm_topk_prob": (True,)}
    ),
    "qwen3_5": Architecture(MODEL_ARCH.QWEN35, _qwen3_5, _NO_BIAS),
    "qwen3_5_moe": Architecture(MODEL_ARCH.QWEN35MOE, _qwen3_5_moe, _NO_BIAS),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
}
