"""Tiny models whose configs use the keys that change a model's arithmetic.

A case is a family and changes to its tiny config, in transformers 4's spelling. ABSENT removes a
key. tests/oracles/record_configs.py records transformers' logits for each case.
"""

import json
import shutil

import mlx.core as mx

from tests import tiny, tiny_vision
from tests.tiny_configs import ABSENT

IDS = [(7 * n) % 250 for n in range(40)]
KEPT_LOGITS = 8

_ORIGINAL = {"original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
_UNTIED = {"tie_word_embeddings": ABSENT, "rope_theta": ABSENT}
# Their tiny configs already have the real ones' peculiar keys.
_REAL = (
    *("qwen3_5_moe", "gemma3", "gemma4", "gemma4_text", "gemma4_moe", "ministral3", "mistral3"),
    *("granite", "olmo3", "lfm2", "lfm2_moe", "gpt_oss"),
)


def _longrope(pairs, original):
    short, long = ([1 + step * n for n in range(pairs)] for step in (0.1, 2.0))
    scaling = {"type": "longrope", "short_factor": short, "long_factor": long}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


CASES = {
    "llama-llama3": ("llama", {"rope_theta": 5e5, "rope_scaling": _LLAMA3 | _ORIGINAL}),
    "llama-defaults": ("llama", _UNTIED),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": _LINEAR}),
    "llama-dynamic": (
        "llama",
        {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16},
    ),
    "mistral-window": ("mistral", {"rope_theta": 1e6, "sliding_window": 8}),
    "qwen2-defaults": ("qwen2", _UNTIED | {"sliding_window": 8}),
    "qwen2-window": ("qwen2", _WINDOW | {"rope_scaling": _YARN}),
    "qwen3-yarn": ("qwen3", _WINDOW | {"rope_scaling": _YARN | {"attention_factor": 1.5}}),
    "qwen3_moe-yarn": ("qwen3_moe", _WINDOW | {"rope_scaling": _YARN | {"mscale": 2.0}}),
    "qwen3_5-layers": ("qwen3_5", {}),
    "gemma2-window": (
        "gemma2",
        {"sliding_window": 8, "query_pre_attn_scalar": ABSENT, "rope_theta": 500.0},
    ),
    "gemma3_text-linear": ("gemma3_text", {"rope_theta": 1e5, "rope_scaling": _LINEAR}),
    "smollm3-window": ("smollm3", _WINDOW | {"rope_theta": 5e6, "rope_scaling": _YARN}),
    "smollm3-defaults": ("smollm3", {"rope_theta": ABSENT}),
    "phi3-short": ("phi3", _longrope(12, 64) | {"partial_rotary_factor": 0.75}),
    "phi3-long": ("phi3", _longrope(16, 36) | {"sliding_window": 30}),
    "llama-untruncated": ("llama", {"rope_scaling": _YARN | {"truncate": False}}),
    **{f"{family}-real": (family, {}) for family in _REAL},
    "gemma4-defaults": ("gemma4", {"rope_parameters": ABSENT, "final_logit_softcapping": ABSENT}),
    "granite-defaults": ("granite", _UNTIED | {"logits_scaling": ABSENT, "rope_scaling": _YARN}),
    "gpt_oss-defaults": ("gpt_oss", dict.fromkeys(("rope_scaling", "rope_theta"), ABSENT)),
    "lfm2-layer_types": (
        "lfm2",
        {"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [0]}
        | {"block_dim": ABSENT, "block_ff_dim": ABSENT, "intermediate_size": 160}
        | {"rope_scaling": _LINEAR},
    ),
    "mistral3-untied": ("mistral3", {"tie_word_embeddings": False}),
    "qwen2_vl-window": ("qwen2_vl", _WINDOW),
    "qwen2_5_vl-defaults": ("qwen2_5_vl", {"tie_word_embeddings": ABSENT}),
    "qwen3_vl-plain": ("qwen3_vl", {}),
    "idefics3-llama3": ("idefics3", {"rope_scaling": _LLAMA3 | _ORIGINAL}),
    "smolvlm-defaults": ("smolvlm", {"rope_theta": ABSENT}),
}


def write_model(folder, family, changes):
    if family in tiny_vision.FAMILIES:
        source = tiny_vision.checkpoint(family)
    else:  # only these changes alter the weights' shapes
        shapes = {key: True for key in changes if key.endswith("bias")}
        shapes |= {"tie_word_embeddings": False} if "tie_word_embeddings" in changes else {}
        source = tiny.checkpoint(family, **shapes)
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    if family == "mistral3":  # the real configs have this key in `text_config` alone
        del config["tie_word_embeddings"]
    for key in [key for key, value in changes.items() if value == ABSENT]:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_with_transformers_5(folder):
    from transformers import AutoConfig

    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()


def last_logits(policy):
    """Runs the path that training takes, packed or unbatched."""
    from pmetal.records import Prompt

    pack = tiny_vision.pack_of([Prompt(tuple(IDS), "")], (0,))
    return policy.network.head(policy.network.hidden(pack.ids, pack, mx.array([len(IDS) - 1])))[0]
