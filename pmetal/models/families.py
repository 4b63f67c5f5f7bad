"""Everything that differs between model families, by the `model_type` of their config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_TEXT, _NESTED = "model.layers", "model.language_model.layers"
FULL, SLIDING = "full_attention", "sliding_attention"
Choices = Mapping[str, tuple[Any, ...]]  # for each config key, the values that MLX can compute

_SILU: Choices = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")
_NO_BIAS: Choices = {"attention_bias": (False, None)}
_GEMMA: Choices = {"hidden_activation": _TANH_GELU, **_NO_BIAS}
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # the others depend on a sequence's length
ROPE_TYPES = (*_STATIC_ROPE, "dynamic", "longrope")


@dataclass(frozen=True)
class Family:
    """What pmetal knows about one family. The defaults describe a family that has no entry."""

    # What MLX's model code can compute. None if it has not been compared with transformers'.
    supports: Choices | None = None
    tower_supports: Choices = field(default_factory=dict)  # the same, for `vision_config`
    rope_types: tuple[str, ...] = ROPE_TYPES
    has_partial_rope: bool = False
    reads_head_dim: bool = True  # if not, a head's size is the hidden size over the heads
    required_keys: tuple[str, ...] = ()  # MLX cannot switch off what these keys set
    layer_types: tuple[str, ...] = (FULL, SLIDING)
    has_one_rope_theta: bool = False  # MLX gives the sliding layers that of the full ones
    has_global_heads: bool = False  # full-attention layers have their own head size and KV heads
    has_old_spelling: bool = True  # transformers would read `rope_scaling` as it is meant
    copied_keys: Mapping[str, str] = field(default_factory=dict)  # mlx-lm's key -> transformers'
    text_type: str | None = None  # the entry is for this `model_type` in `text_config` alone
    text_config_ties: bool = False  # `tie_word_embeddings` in `text_config` overrules the outer one
    windows_every_layer: bool = False  # `sliding_window` applies even without `layer_types`
    # The key from which mlx-lm learns that every nth layer has full attention.
    full_attention_key: str | None = None
    # The language model's keys that MLX looks for outside `text_config`.
    top_level_keys: Literal["all", "vocab_size"] | None = None
    offset_norms: bool = False  # the Hub's layout stores each norm's weight minus 1
    saved_head_wins: bool = False  # MLX uses a saved `lm_head` even if the embeddings are tied
    # The way from mlx-lm's names to the Hub's, if it is known: the same prefixes, Qwen3.5's, or
    # those of the language model alone, where transformers would otherwise need a vision tower.
    hub_layout: Literal["same", "qwen3_5", "text_model"] | None = None
    text_class: str | None = None  # transformers' class for that language model
    # How the Hub stores experts: a tensor for each, or a `gate_up_proj` and a `down_proj` for all.
    # gpt-oss interleaves the gate's outputs with the others, and has [experts, inputs, outputs].
    experts: Literal["separate", "joined", "interleaved"] | None = None
    peft_joins_experts: bool = False  # it takes an adapter with a layer for each expert
    renamed_layers: Mapping[str, str] = field(default_factory=dict)  # mlx-lm's -> the Hub's
    text_blocks: str | None = None  # where transformers keeps the blocks, when loaded for text
    vision_blocks: str | None = None  # and when loaded with the vision tower
    image_processor: Literal["qwen", "idefics"] | None = None  # None: --vlm cannot train it
    classifier: str | None = None  # its transformers class's prefix, if it can be a reward model
    is_encoder: bool = False
    renamed_keys: Mapping[str, str] = field(default_factory=dict)  # BERT's key -> this family's


def _with_tower(text: Family, text_class: str) -> Family:
    return replace(text, hub_layout="text_model", text_class=text_class, text_blocks=_NESTED)


_USUAL = Family(supports=_SILU, hub_layout="same", text_blocks=_TEXT)
_QWEN3 = replace(_USUAL, supports={**_SILU, **_NO_BIAS})
_QWEN3_5 = Family(
    supports={**_SILU, "norm_topk_prob": (True,)},
    rope_types=_STATIC_ROPE,
    layer_types=(FULL, "linear_attention"),
    has_partial_rope=True,
    full_attention_key="full_attention_interval",
    offset_norms=True,
    hub_layout="qwen3_5",
    text_blocks=_TEXT,
)
_GEMMA3 = Family(
    supports={**_GEMMA, "attn_logit_softcapping": (None,), "final_logit_softcapping": (None,)},
    rope_types=_STATIC_ROPE,
    full_attention_key="sliding_window_pattern",
)
_GEMMA4 = Family(
    supports={**_GEMMA, "use_bidirectional_attention": (None, "vision")},
    rope_types=("default", "proportional"),
    has_global_heads=True,
    has_old_spelling=False,
    hub_layout="same",
    experts="joined",
    text_blocks=_TEXT,
)
_MINISTRAL3 = replace(
    _USUAL,
    supports={**_SILU, "sliding_window": (None,)},
    rope_types=_STATIC_ROPE,
    layer_types=(FULL,),
)
_LFM2 = replace(
    _USUAL,
    supports={"tie_word_embeddings": (True,)},
    rope_types=_STATIC_ROPE,
    layer_types=(FULL, "conv"),
    reads_head_dim=False,
)
_QWEN_VL = Family(
    supports=_SILU,
    rope_types=("default",),
    reads_head_dim=False,
    top_level_keys="all",
    image_processor="qwen",
    vision_blocks=_NESTED,
)
_IDEFICS = Family(
    supports={**_SILU, **_NO_BIAS, "mlp_bias": (False,), "model_type": ("llama",)},
    tower_supports={"hidden_act": _TANH_GELU},
    rope_types=_STATIC_ROPE,
    reads_head_dim=False,
    saved_head_wins=True,
    image_processor="idefics",
    vision_blocks="model.text_model.layers",
)

FAMILIES = {
    "llama": replace(_USUAL, classifier="Llama"),
    "mistral": replace(_USUAL, windows_every_layer=True),
    "qwen2": replace(_USUAL, reads_head_dim=False, classifier="Qwen2"),
    "qwen3": replace(_QWEN3, classifier="Qwen3"),
    "qwen3_moe": replace(
        _QWEN3, windows_every_layer=True, experts="separate", peft_joins_experts=True
    ),
    "qwen3_5": replace(_QWEN3_5, vision_blocks=_NESTED),
    "qwen3_5_moe": replace(_QWEN3_5, experts="joined"),
    "gemma2": replace(
        _USUAL,
        supports={**_GEMMA, "tie_word_embeddings": (True,)},
        required_keys=("attn_logit_softcapping", "final_logit_softcapping"),
    ),
    "gemma3": replace(
        _with_tower(_GEMMA3, "Gemma3ForCausalLM"),
        top_level_keys="vocab_size",
        vision_blocks=_NESTED,
    ),
    "gemma3_text": replace(_GEMMA3, saved_head_wins=True, hub_layout="same", text_blocks=_TEXT),
    "gemma4": replace(_with_tower(_GEMMA4, "Gemma4ForCausalLM"), top_level_keys="vocab_size"),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": Family(has_old_spelling=False),
    "mistral3": replace(
        _with_tower(_MINISTRAL3, "Ministral3ForCausalLM"),
        text_type="ministral3",
        text_config_ties=True,
    ),
    "ministral3": _MINISTRAL3,
    "granite": replace(_USUAL, reads_head_dim=False),
    "olmo3": replace(
        _USUAL,
        rope_types=_STATIC_ROPE,
        required_keys=("sliding_window",),
        has_one_rope_theta=True,
    ),
    "lfm2": replace(
        _LFM2, copied_keys={"block_dim": "hidden_size", "block_ff_dim": "intermediate_size"}
    ),
    "lfm2_moe": replace(
        _LFM2,
        experts="separate",
        renamed_layers={"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    ),
    "gpt_oss": replace(
        _USUAL,
        experts="interleaved",
        supports={
            "attention_bias": (True,),
            "tie_word_embeddings": (False,),
            "swiglu_alpha": (1.702,),
            "swiglu_limit": (7,),
        },
        rope_types=_STATIC_ROPE,
        required_keys=("sliding_window",),
    ),
    "phi3": replace(_USUAL, has_partial_rope=True, reads_head_dim=False, windows_every_layer=True),
    "smollm3": _USUAL,
    "qwen2_vl": replace(_QWEN_VL, tower_supports={"hidden_act": ("quick_gelu",)}),
    "qwen2_5_vl": replace(_QWEN_VL, tower_supports=_SILU),
    "qwen3_vl": replace(
        _QWEN_VL,
        supports=_QWEN3.supports,
        tower_supports={"hidden_act": _TANH_GELU},
        reads_head_dim=True,
        top_level_keys=None,
    ),
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "bert": Family(classifier="Bert", is_encoder=True),
    "distilbert": Family(
        classifier="DistilBert",
        is_encoder=True,
        renamed_keys={
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_attention_heads": "n_heads",
            "num_hidden_layers": "n_layers",
            "hidden_act": "activation",
        },
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    family = FAMILIES.get(config["model_type"], Family())
    inner = (config.get("text_config") or {}).get("model_type")
    return family if family.text_type in (None, inner) else Family()


def is_verified(config: Mapping[str, Any]) -> bool:
    """Whether MLX's code for this model has been compared with transformers', key by key.

    A model that brings its own code may differ from its family in any way.
    """
    return family_of(config).supports is not None and "model_file" not in config


def has_gelu(config: Mapping[str, Any]) -> bool:
    """Whether the MLP's activation is a GELU. Every Gemma's is, whatever its config says."""
    text = {**config, **(config.get("text_config") or {})}
    activation = str(text.get("hidden_act") or text.get("activation_function"))
    return config["model_type"].startswith("gemma") or "gelu" in activation
