"""Builds a small copy of a model from its config, with random weights."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map_with_path

from pmetal.models.config import Config, text_config

WINDOW = 4  # tokens, for every window and every other limit on what a token sees
VOCAB = 96
_MOST_PARAMETERS = 60_000_000

_LAYERS = 8

_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
# These shrink by one factor, so that each head keeps its size.
_WIDTHS = r"hidden_size|n_embd|d_model|model_dim|block_dim|dim|lru_width|mamba_d_ssm"
_HEAD_COUNTS = r"\w+_heads|n_head(_kv)?|(\w+_)?n_groups|num_(query|attention)_groups"
_SIZES = {
    r"(\w+_)?vocab_size\w*": VOCAB,
    r"\w*(intermediate|ffn_hidden|ff)_(size|dim)\w*|n_inner|ffn_dim|hidden_dim": 64,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|experts_per_token": 2,
    r"linear_num_(key|value)_heads": 2,  # one must divide the other, which rounding could spoil
    r"n_group|topk_group|num_expert_group": 1,
    r"sliding_window(_size)?|\w*window_size|attention_chunk_size|index_topk|floor_scale": WINDOW,
}


def shrunken_config(config: Config, layers: int | None = None) -> Config:
    """With `layers`, it is also cut to that many."""
    text = text_config(config)
    depth = next((text[key] for key in _DEPTHS if isinstance(text.get(key), int)), None)
    heads = next((text[key] for key in _HEADS if isinstance(text.get(key), int)), 16)
    factor = heads / 2 if heads > 2 else 1

    def shrunk(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: shrunk(inner, x) for inner, x in value.items()}
        if isinstance(value, list):
            return [shrunk(key, x) for x in (value[:layers] if len(value) == depth else value)]
        if type(value) is not int or value <= 0:
            return value
        if layers and key in (*_DEPTHS, "num_kv_shared_layers"):
            return min(value, layers if key in _DEPTHS else layers // 4)
        if limits := [size for name, size in _SIZES.items() if re.fullmatch(name, key)]:
            return min(value, *limits)
        is_scaled = re.fullmatch(_WIDTHS, key) or re.fullmatch(_HEAD_COUNTS, key)
        return max(1, round(value / factor)) if is_scaled else value

    # A wrapper's default vocabulary may overrule its language model's.
    return {"vocab_size": VOCAB} | shrunk("", config)


def random_copy(config: Config, build: Callable[[Config], nn.Module]) -> nn.Module:
    """It has the model's first blocks if they hold every kind of layer, and otherwise all."""
    model = build(shrunken_config(config))
    if len(model.layers) > _LAYERS:
        with contextlib.suppress(ValueError, LookupError, AssertionError):
            shallow = build(shrunken_config(config, _LAYERS))
            model = shallow if _kinds_of_layer(shallow) == _kinds_of_layer(model) else model
    if sum(x.size for x in dict(tree_flatten(model.parameters())).values()) > _MOST_PARAMETERS:
        raise ValueError("its sizes have names that pmetal does not know")
    constants = (x for module in model.modules() for x in module.values())
    if any(_holds_token_ids(x) for x in constants):  # MLX checks no index against its array
        raise ValueError("its code names tokens of the whole vocabulary")
    noise = Noise()

    def randomised(path: str, weight: mx.array) -> mx.array:
        if not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        if weight.ndim > 1:
            return noise(weight.shape, (weight.shape[-1] if weight.shape[-1] > 1 else 4) ** -0.5)
        # Norms below 1 keep attention soft, so that many layers do not amplify rounding.
        values = noise(weight.shape, 0.1) + (0.5 if "norm" in path or "scal" in path else 0)
        return values / 4 if "q_norm" in path else values  # Gemma 4 has no other scale for scores

    model.update(tree_map_with_path(randomised, model.parameters()))
    model.freeze()
    model.eval()
    return model


def _holds_token_ids(x: Any) -> bool:
    is_integer = isinstance(x, mx.array) and x.size and mx.issubdtype(x.dtype, mx.signedinteger)
    return bool(is_integer and x.max() >= VOCAB)


def _kinds_of_layer(model: nn.Module) -> set[tuple[str, str]]:
    return {(path, type(x).__name__) for block in model.layers for path, x in block.named_modules()}


class Noise:
    """Normal values. They are cut from one pool, since drawing each would take seconds."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._pool = self._random.standard_normal(100_003, np.float32)

    def __call__(self, shape: tuple[int, ...], deviation: float) -> mx.array:
        values = np.resize(np.roll(self._pool, self._random.integers(len(self._pool))), shape)
        return mx.array(values * np.float32(deviation))
