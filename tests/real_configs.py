"""The shapes of real checkpoints, as their config.json files give them, for planning memory.

The numbers are from copies of these files in public repositories, and from the defaults of
transformers and mlx-lm. Gemma-3-1B, Phi-4-mini, OLMo-3-7B and gpt-oss-20b have their published
parameter counts exactly. Not confirmed against a copy:

- the RoPE bases and context lengths of Qwen3.5, Gemma 2, Gemma 3 and SmolLM3;
- Gemma-3-1B's window;
- Phi-4-mini's `long_factor`, which is approximated here.
"""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _shape(layers, hidden, mlp, heads, kv_heads, vocabulary, context, tied, **others):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-6,
        "torch_dtype": "bfloat16",
    } | others


def _wrapped(model_type, text):
    """Without the vision and audio towers, which mlx-lm does not load."""
    outer = {key: text[key] for key in ("tie_word_embeddings", "torch_dtype")}
    return {"model_type": model_type, "text_config": text} | outer


def _qwen3_5(layers, hidden, mlp, heads, kv_heads, value_heads):
    text = _shape(layers, hidden, mlp, heads, kv_heads, 248320, 262144, True) | {
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "full_attention_interval": 4,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * (layers // 4),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    }
    return _wrapped("qwen3_5", text)


_GEMMA = {"head_dim": 256, "hidden_activation": "gelu_pytorch_tanh"}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}

CONFIGS = {
    "Qwen3.5-0.8B": _qwen3_5(24, 1024, 3584, 8, 2, value_heads=16),
    "Qwen3.5-4B": _qwen3_5(32, 2560, 9216, 16, 4, value_heads=32),
    "Gemma-4-E2B": _wrapped(
        "gemma4",
        _shape(35, 1536, 6144, 8, 1, 262144, 131072, True, **_GEMMA)
        | {
            "model_type": "gemma4_text",
            "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
            "sliding_window": 512,
            "global_head_dim": 512,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 256,
            "vocab_size_per_layer_input": 262144,
            "attention_k_eq_v": False,
            "enable_moe_block": False,
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                FULL: {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1e6,
                },
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "Gemma-3-1B": _shape(26, 1152, 6912, 4, 1, 262144, 32768, True, **_GEMMA)
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    "Gemma-2-2B": _shape(26, 2304, 9216, 8, 4, 256000, 8192, True, **_GEMMA)
    | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "rope_theta": 1e4,
    },
    "SmolLM3-3B": _shape(36, 2048, 11008, 16, 4, 128256, 65536, True)
    | {"model_type": "smollm3", "no_rope_layers": [1, 1, 1, 0] * 9, "rope_theta": 5e6},
    "Phi-4-mini": _shape(32, 3072, 8192, 24, 8, 200064, 131072, True, rms_norm_eps=1e-5)
    | {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "sliding_window": 262144,
        "original_max_position_embeddings": 4096,
        "rope_theta": 1e4,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0] * 48,
            "long_factor": [min(1.11832**n, 32.0) for n in range(48)],
        },
    },
    "Ministral-3-3B": _wrapped(
        "mistral3",
        _shape(26, 3072, 9216, 32, 8, 131072, 262144, True, rms_norm_eps=1e-5)
        | {
            "model_type": "ministral3",
            "head_dim": 128,
            "sliding_window": None,
            "rope_parameters": _YARN
            | {
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 16384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
    "Granite-4.1-3B": _shape(40, 2560, 8192, 40, 8, 100352, 131072, True, rms_norm_eps=1e-5)
    | {
        "model_type": "granite",
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 10.0,
        "attention_bias": False,
        "mlp_bias": False,
        "rope_theta": 1e7,
    },
    "OLMo-3-7B": _shape(32, 4096, 11008, 32, 32, 100278, 65536, False)
    | {
        "model_type": "olmo3",
        "layer_types": ([SLIDING] * 3 + [FULL]) * 8,
        "sliding_window": 4096,
        "rope_theta": 5e5,
        "rope_scaling": _YARN
        | {
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "attention_factor": 1.2079441541679836,
        },
    },
    "LFM2-1.2B": _shape(16, 2048, 12288, 32, 8, 65536, 128000, True)
    | {
        "model_type": "lfm2",
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_dim": 2048,
        "block_ff_dim": 12288,  # the MLP has two thirds of it, 8,192
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    "gpt-oss-20b": _shape(24, 2880, 2880, 64, 8, 201088, 131072, False, rms_norm_eps=1e-5)
    | {
        "model_type": "gpt_oss",
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "layer_types": [SLIDING, FULL] * 12,
        "sliding_window": 128,
        "rope_theta": 150000,
        "rope_scaling": _YARN
        | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},  # of the experts alone
    },
}
