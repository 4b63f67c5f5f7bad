"""The configs of the tiny checkpoints, with the peculiar fields of the real ones.

Windows, caps and original context lengths are small, so that each matters within 40 tokens.
"""

VOCAB_SIZE = 288  # beyond the tokenizer, as Qwen's is
ABSENT = "absent"  # removes a key
FULL, SLIDING = "full_attention", "sliding_attention"

_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
_GEMMA = {"query_pre_attn_scalar": 32, "hidden_activation": "gelu_pytorch_tanh"}
_QWEN3_5 = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_NO_HEAD_DIM = {"head_dim": ABSENT, "num_attention_heads": 2, "num_key_value_heads": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_GEMMA3 = _GEMMA | {"sliding_window": 8, "sliding_window_pattern": 2, "rope_local_base_freq": 1e3}
_GEMMA4 = {  # as E2B
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_key_value_heads": 1,
    "global_head_dim": 64,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 0.5,
    "sliding_window": 8,
    "use_bidirectional_attention": None,
    "rope_theta": ABSENT,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
_GEMMA4_MOE = _GEMMA4 | {  # as 26B-A4B
    "model_type": "gemma4",
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_MINISTRAL3 = {
    "max_position_embeddings": 8192,
    "sliding_window": None,
    "rope_theta": ABSENT,
    "rope_parameters": _YARN
    | {
        "type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.5,
    },
}
_LFM2 = _NO_HEAD_DIM | {
    "num_hidden_layers": 3,
    "rms_norm_eps": ABSENT,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "conv_bias": False,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "swiglu_limit": 7.0,
    "attention_bias": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 8,
    "tie_word_embeddings": False,
    "rope_theta": 150000,
    "rope_scaling": _YARN
    | {"factor": 32.0, "original_max_position_embeddings": 256, "truncate": False},
}
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
        *("model.embed_tokens", "lm_head"),
    ],
}
# By the model type, or by a name of its own for a second shape of one type.
_ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", {}),
    # Qwen2 has no setting for the head's size: it is 64 / 2 here.
    "qwen2": ("Qwen2ForCausalLM", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "mistral": ("MistralForCausalLM", {}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2}),
    "phi3": ("Phi3ForCausalLM", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            "norm_topk_prob": True,
            "tie_word_embeddings": False,
        },
    ),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA3),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 3.0},
    ),
    "gemma2_window": (
        "Gemma2ForCausalLM",
        _GEMMA
        | {
            "model_type": "gemma2",
            "sliding_window": 8,
            "query_pre_attn_scalar": 16,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 0.5,
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        _GEMMA3 | {"rope_theta": 1e5, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("Gemma4ForConditionalGeneration", _GEMMA4),
    "gemma4_text": ("Gemma4ForCausalLM", _GEMMA4),
    "gemma4_moe": ("Gemma4ForConditionalGeneration", _GEMMA4_MOE),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _QWEN3_5),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN3_5
        | _EXPERTS
        | {
            "intermediate_size": ABSENT,
            "shared_expert_intermediate_size": 64,
            "tie_word_embeddings": False,
        },
    ),
    "phi4_mini": (
        "Phi3ForCausalLM",
        _NO_HEAD_DIM
        | {
            "model_type": "phi3",
            "partial_rotary_factor": 0.75,
            "sliding_window": 262144,
            "original_max_position_embeddings": 4096,  # so the short factors apply
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1 + 0.1 * n for n in range(12)],
                "long_factor": [1 + 2.0 * n for n in range(12)],
            },
        },
    ),
    "ministral3": ("Ministral3ForCausalLM", _MINISTRAL3),
    "mistral3": ("Mistral3ForConditionalGeneration", _MINISTRAL3),
    "granite": (
        "GraniteForCausalLM",
        _NO_HEAD_DIM
        | {
            "attention_multiplier": 0.3,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "attention_bias": False,
            "mlp_bias": False,
        },
    ),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        _NO_HEAD_DIM
        | dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier"), 1.0)
        | dict.fromkeys(("attention_bias", "mamba_proj_bias", "mamba_conv_bias"), False)
        | {"layer_types": ["mamba", "attention"], "attention_multiplier": 0.3}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 1}
        | {"mamba_d_state": 32, "mamba_d_conv": 4},
    ),
    "olmo3": (
        "Olmo3ForCausalLM",
        _NO_HEAD_DIM
        | {
            "layer_types": [SLIDING, FULL],
            "sliding_window": 8,
            "tie_word_embeddings": False,
            "rope_theta": 500000,
            "rope_scaling": _YARN
            | {
                "factor": 8.0,
                "original_max_position_embeddings": 16,
                "attention_factor": 1.2079441541679836,
            },
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        _LFM2
        | {
            "full_attn_idxs": [1],
            "intermediate_size": ABSENT,
            "block_dim": 64,
            "block_ff_dim": 160,  # two thirds of it, rounded up, is 128
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 64,
            "tie_word_embeddings": ABSENT,
            "tie_embedding": True,
        },
    ),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        _LFM2
        | _EXPERTS
        | {
            "layer_types": ["conv", FULL, "conv"],
            "num_dense_layers": 1,
            "norm_topk_prob": True,
            "use_expert_bias": True,
            "routed_scaling_factor": 1.5,
        },
    ),
    "gpt_oss": ("GptOssForCausalLM", _GPT_OSS | {"quantization_config": _MXFP4}),
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}
# For the types that keep the language model in `text_config`: its type, and their other keys.
_WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "gemma3": (
        "gemma3_text",
        {
            "vocab_size": VOCAB_SIZE,
            "mm_tokens_per_image": 4,
            "vision_config": _TOWER
            | {"model_type": "siglip_vision_model", "vision_use_head": False},
        },
    ),
    "gemma4": ("gemma4_text", {"vocab_size": VOCAB_SIZE}),
    "mistral3": (
        "ministral3",
        {
            "image_token_index": VOCAB_SIZE - 1,
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8},
        },
    ),
}


def model_type(family):
    return _ARCHITECTURES[family][1].get("model_type", family)


def config_of(family, dtype, overrides):
    """`overrides` are the language model's."""
    architecture, particular = _ARCHITECTURES[family]
    config = _SHAPE | particular | overrides
    config = {key: value for key, value in config.items() if value != ABSENT}
    if wrapper := _WRAPPERS.get(model_type(family)):
        config = wrapper[1] | {
            "text_config": config | {"model_type": wrapper[0], "dtype": dtype},
            "tie_word_embeddings": config["tie_word_embeddings"],
        }
    return config | {
        "model_type": model_type(family),
        "architectures": [architecture],
        "torch_dtype": dtype,
    }
