"""Applies the sliding windows and RoPE scaling that MLX's model code reads wrongly or not at all.

This module changes the internals of mlx-lm's and mlx-vlm's models. tests/models/test_config.py
compares the result with transformers.
"""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.rope_utils import SuScaledRoPE, initialize_rope

from pmetal.models.config import ORIGINAL_CONTEXT, Config, layer_ropes, layer_windows, text_config
from pmetal.models.families import SLIDING, is_verified
from pmetal.models.internals import NotPackableError


def correct_model(model: nn.Module, config: Config) -> list[str]:
    """Makes `model` compute what `config` says. Returns the keys that MLX would have ignored."""
    if not is_verified(config):
        return []
    text = getattr(model, "language_model", model)
    decoder, settings = getattr(text, "model", text), text_config(config)
    ropes, ignored = layer_ropes(config), set()
    windows = layer_windows(config)
    for number, (block, window, rope) in enumerate(
        zip(decoder.layers, windows, ropes, strict=True)
    ):
        attention = block.get("self_attn")
        block.window = window  # the packed path reads this, and makes its own masks
        if window and not _applies_window(decoder, number):
            _override_call(block, _call_with_window)
            ignored.add("sliding_window")
        if attention and _correct_rope(attention, rope, settings):
            ignored.add("rope_scaling")
    if ropes[0]["rope_type"] == "longrope" and not _is_short(ropes[0], settings):
        decoder.short_context = ropes[0][ORIGINAL_CONTEXT]
        _override_call(decoder, _call_with_longrope)
    return sorted(ignored)


def limited_to(config: Config, tokens: int | None) -> Config:
    """Returns the config of a model that computes the same on sequences of up to `tokens`.

    LongRoPE changes its factors for a whole sequence once that outgrows the original context, which
    packed tokens cannot do. So if no sequence will, the context is cut to the original one.
    """
    rope = config.get("rope_parameters") or {}
    if not (tokens and is_verified(config) and rope.get("rope_type") == "longrope"):
        return config
    if tokens > rope[ORIGINAL_CONTEXT]:
        return config
    factor = rope.get("factor") or config["max_position_embeddings"] / rope[ORIGINAL_CONTEXT]
    changes = {"max_position_embeddings": rope[ORIGINAL_CONTEXT]}
    return config | changes | {"rope_parameters": rope | {"factor": factor}}


def _is_short(rope: Config, settings: Config) -> bool:
    return settings["max_position_embeddings"] <= rope[ORIGINAL_CONTEXT]


class LongRoPE(nn.Module):
    """Uses the short factors within the original context, and the long factors beyond it.

    mlx-lm uses the long factors at every length.
    """

    def __init__(self, dims: int, rope: Config, context: int) -> None:
        super().__init__()
        self.limit = original = rope[ORIGINAL_CONTEXT]
        factor = max(1.0, rope.get("factor") or context / original)
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
        self.short, self.long = (
            SuScaledRoPE(dims, rope["rope_theta"], long_factor=rope[key], long_mscale=scale)
            for key in ("short_factor", "long_factor")
        )

    def __call__(self, x: mx.array, offset: int = 0) -> mx.array:
        return (self.long if offset + x.shape[-2] > self.limit else self.short)(x, offset)


def _applies_window(decoder: nn.Module, number: int) -> bool:
    """Whether the model's own code gives this block a sliding window."""
    block, kinds = decoder.layers[number], decoder.get("layer_types")
    flag = getattr(block, "use_sliding", False) or getattr(block.self_attn, "is_sliding", False)
    return bool(flag or (kinds and kinds[number] == SLIDING))


def _correct_rope(attention: nn.Module, rope: Config, settings: Config) -> bool:
    """Returns whether the layer's RoPE had to change."""
    kind, built = rope["rope_type"], attention.get("rope")
    # SmolLM3 has layers with no RoPE, whose stand-in has no size.
    if kind == "default" or not (hasattr(built, "dims") or hasattr(built, "dim")):
        return False
    dims = int(settings["head_dim"] * (rope.get("partial_rotary_factor") or 1))
    context = settings["max_position_embeddings"]
    if kind == "longrope":
        both = LongRoPE(dims, rope, context)
        attention.rope = both.short if _is_short(rope, settings) else both
        return True
    is_changed = isinstance(built, nn.RoPE) and built.scale == 1
    if is_changed:
        scaling = {key: value for key, value in rope.items() if value is not None}
        attention.rope = initialize_rope(
            dims, rope["rope_theta"], built.traditional, scaling | {"type": kind}, context
        )
    if kind == "yarn" and not math.isclose(attention.rope.mscale, _yarn_attention_factor(rope)):
        attention.rope.mscale, is_changed = _yarn_attention_factor(rope), True
    if kind == "yarn" and not rope.get("truncate", True):
        attention.rope._freqs, is_changed = _untruncated_yarn_periods(dims, rope), True
    return is_changed


def _untruncated_yarn_periods(dims: int, rope: Config) -> mx.array:
    """YaRN's inverse frequencies. mlx-lm rounds the ends of the ramp, which gpt-oss does not."""

    def pair_with(turns: float) -> float:
        return dims / 2 * math.log(rope[ORIGINAL_CONTEXT] / (turns * math.tau), rope["rope_theta"])

    low = max(pair_with(rope.get("beta_fast") or 32), 0)
    high = min(pair_with(rope.get("beta_slow") or 1), dims - 1)
    pairs = mx.arange(dims // 2)
    ramp = mx.clip((pairs - low) / (high - low or 0.001), 0, 1)
    return rope["rope_theta"] ** (2 * pairs / dims) / (1 - ramp + ramp / rope["factor"])


def _yarn_attention_factor(rope: Config) -> float:
    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, rope["factor"]))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return mscale(rope["mscale"]) / mscale(rope["mscale_all_dim"])
    return mscale(1)


def _override_call(module: nn.Module, call: Any) -> None:
    """Gives one module a subclass of its own, so that its weights keep their paths."""
    own = type(module)
    module.__class__ = type(own.__name__, (own,), {"__call__": call, "__module__": own.__module__})


def _call_with_window(
    block: Any, x: mx.array, mask: Any = None, cache: Any = None, *rest: Any
) -> Any:
    offset = 0 if cache is None else cache.offset  # packed tokens have an array of offsets
    if isinstance(offset, int) and offset + x.shape[1] > block.window:
        mask = create_causal_mask(x.shape[1], offset, window_size=block.window)
    return super(type(block), block).__call__(x, mask, cache, *rest)


def _call_with_longrope(decoder: Any, ids: mx.array, cache: Any = None, *rest: Any) -> mx.array:
    """Refills the KV cache when a sequence outgrows the short factors, as transformers does."""
    length = ids.shape[1]
    if cache and isinstance(cache[0].offset, mx.array):
        raise NotPackableError(
            f"its RoPE changes beyond {decoder.short_context} tokens, which a prompt and its "
            "completion may exceed under --max-seq-len and --max-completion-length"
        )
    if cache is not None and (offset := cache[0].offset) <= decoder.short_context:
        cache[0].ids = mx.concatenate([cache[0].ids[:, :offset], ids], axis=1) if offset else ids
        mx.eval(cache[0].ids)
        if offset + length > decoder.short_context:
            ids = cache[0].ids
            for layer in cache:
                layer.trim(offset)
    return super(type(decoder), decoder).__call__(ids, cache, *rest)[:, -length:]
