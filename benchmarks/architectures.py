"""Tries each of mlx-lm's architectures on each path, and writes the table in docs/models.md.

An architecture's config is transformers' default one. Sizes that it lacks get usual values.
"""

import dataclasses
import importlib
import logging
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import click
import mlx_lm.models
from transformers import CONFIG_MAPPING
from transformers import logging as transformers_logging

from pmetal.errors import InputError
from pmetal.models.config import mlx_config
from pmetal.models.corrections import limited_to
from pmetal.models.trial import NOT_TRIED, choose_path
from tests import real_configs

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_TABLE = re.compile(r"(?<=<!-- architectures -->\n).*?(?=<!-- end -->)", re.DOTALL)
_LONGEST = 2048 + 1024  # tokens, with the default limits
_ROWS = {
    "packed": "Fast",
    "batched": "Fallback, batched",
    "unbatched": "Fallback, unbatched",
    "untried": "Not tried, for want of a config that builds",
}
_USUAL = {
    r"hidden_size|n_embd|d_model|model_dim|hidden_dim|dim_model_base": 1024,
    r"num_(hidden_|transformer_)?layers|n_layers?|conv_window|layer_group_size": 4,
    r"(swa_)?num_(attention_)?heads|n_heads?": 16,
    r"(swa_)?num_(key_value|kv)_heads|n_kv_heads|num_attention_groups|ffn_dim_divisor": 8,
    r"(swa_)?(v_)?head_dim|qk_nope_head_dim|k?[qv]_lora_rank|\w+_low_rank_dim": 64,
    r"qk_rope_head_dim|rotary_dim": 32,
    r"\w*(intermediate|ffn_hidden)_size|n_inner": 2048,
    r"vocab_size": 32000,
    r"\w*norm_eps(ilon)?": 1e-6,
    r"(swa_)?rope_theta|rotary_emb_base": 10000.0,
    r"max_position_embeddings|n_ctx|block_size": 8192,
    r"tie_word_embeddings|\w*bias|norm_topk_prob|use_\w+|\w+_norm|mla_scale_\w+": False,
    r"(num|n)_(local_|routed_)?experts|zero_expert_num": 8,
    r"num_experts_per_tok|moe_topk|cla_share_factor|num_kv_reuse_layers|dense_attention_\w+": 2,
    r"(num|n)_shared_experts?|first_k_dense_replace|n_group|topk_group|decoder_sparse_step": 1,
    r"moe_layer_freq|group_norm_size": 1,
    r"routed_scaling_factor|partial_rotary_factor|rotary_pct|scale_\w+|gegelu_limit": 1.0,
    r"sliding_window(_size)?": 4096,
    r"mlp_only_layers": [],
    r"sliding_window_layers": [1, 3],
    r"layer_types": ["sliding_attention", "full_attention"] * 2,
    r"topk_method": "noaux_tc",
    r"scoring_func": "sigmoid",
    r"attention_method": "MLA",
    r"zero_expert_type": "identity",
    r"rope_scaling": None,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
_LLAMA, _LFM2 = real_configs.CONFIGS["SmolLM3-3B"], real_configs.CONFIGS["LFM2-1.2B"]
# What the published checkpoints have, where the defaults will not do.
_PARTICULAR = {
    "dbrx": {"attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 5e5}},
    "deepseek_v2": {"rope_scaling": _YARN, "num_experts_per_tok": 2},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2-vl": {"text_config": _LFM2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "minicpm3": {"rope_scaling": {}},
    "pixtral": {"text_config": _LLAMA | {"model_type": "mistral"}},
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
def main(names):
    """With NAMES, it only prints those."""
    transformers_logging.set_verbosity_error()
    logging.disable(logging.WARNING)
    found = defaultdict(list)
    for name in names or architectures():
        path, reason = outcome(name)
        found[path].append(f"`{name}`")
        click.echo(f"{name}: {path}{f', since {reason}' if reason else ''}")
    if not names:
        rows = (f"| {title} | {', '.join(found[path])} |\n" for path, title in _ROWS.items())
        table = "| Path | `model_type` |\n|---|---|\n" + "".join(rows)
        PAGE.write_text(_TABLE.sub(table, PAGE.read_text()))


def architectures():
    names = (module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__))
    return [name for name in names if _arguments(name)]


def outcome(name):
    """The result for the first config of which a copy runs."""
    reason = None
    for config in _configs(name):
        try:
            choice = choose_path(limited_to(mlx_config(config), _LONGEST))
        except InputError as error:
            reason = reason or str(error)
            continue
        if not (choice.reason or "").startswith(NOT_TRIED):
            return choice.path, choice.reason
        reason = reason or choice.reason
    return "untried", reason


def _arguments(name):
    """The dataclass that the architecture reads its config into, or None if it is no model."""
    try:
        module = importlib.import_module(f"mlx_lm.models.{name}")
    except (ImportError, SystemExit):  # it needs a package of its own
        return None
    return getattr(module, "ModelArgs", None) if hasattr(module, "Model") else None


def _configs(name):
    yield from (real for real in real_configs.CONFIGS.values() if real["model_type"] == name)
    fields = dataclasses.fields(_arguments(name))
    required = [x.name for x in fields if x.default is x.default_factory is dataclasses.MISSING]
    usual = {key: x for key in required for kind, x in _USUAL.items() if re.fullmatch(kind, key)}
    particular = _PARTICULAR.get(name, {})
    if name in CONFIG_MAPPING:
        stated = CONFIG_MAPPING[name]().to_dict()
        yield usual | {key: x for key, x in stated.items() if x is not None} | particular
    defaults = {x.name: x.default for x in fields if x.default is not dataclasses.MISSING}
    yield usual | defaults | particular | {"model_type": name}


if __name__ == "__main__":
    main()
