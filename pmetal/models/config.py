"""Translates a config.json, as transformers 4 or 5 saves it, for mlx-lm and mlx-vlm.

transformers decides what a config means, and supplies the defaults of absent keys. MLX's libraries
have other defaults, and skip keys that they do not know. So each key that changes the model's
arithmetic is translated here, applied to the loaded model by `corrections`, or refused.
"""

import copy
import functools
import json
from collections.abc import Mapping
from typing import Any

from pmetal.errors import InputError
from pmetal.models.families import Choices, Family, family_of, is_verified

Config = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
_EVERY_FAMILY_SUPPORTS: Choices = {
    "is_causal": (True, None),
    "use_bidirectional_attention": (False, None),
    "per_layer_config": (None, {}),
}
_QUANT_METHODS = ("awq", "gptq", "bitnet", "compressed-tensors", "modelopt", "mxfp4", "mxfp8")


class _UnsupportedError(Exception):
    """Its message names a setting that MLX cannot compute."""


def mlx_config(config: Mapping[str, Any], name: str = "The model") -> Config:
    """Returns a config that MLX's libraries and both versions of transformers all read alike.

    It states every default, and has both spellings of the RoPE settings. Raises `InputError` for a
    setting that MLX cannot compute. `name` is the model's name, for that message.
    """
    try:
        return copy.deepcopy(_translate(json.dumps(config)))
    except _UnsupportedError as error:
        raise InputError(
            f"{name} has {error} in its config.json, which MLX's {config['model_type']} model "
            "cannot compute. Choose another model."
        ) from None
    except Exception as error:  # transformers' validators raise errors of many types
        raise InputError(
            f"{name} has a config.json that is not valid: {' '.join(str(error).split()):.300}. "
            "Fix that file, or download it again."
        ) from None


def text_config(config: Mapping[str, Any]) -> Config:
    """The language model's settings, wherever the config keeps them."""
    return {**config, **(config.get("text_config") or {})}


def layer_windows(config: Mapping[str, Any]) -> list[int | None]:
    """Each layer's sliding window, or None for a layer that attends to the whole context."""
    text = text_config(config)
    window = text.get("sliding_window")
    if window is not None and window >= text["max_position_embeddings"]:
        window = None
    usual = SLIDING if family_of(config).windows_every_layer else FULL
    kinds = text.get("layer_types") or [usual] * text["num_hidden_layers"]
    return [window if kind == SLIDING else None for kind in kinds]


def layer_ropes(config: Mapping[str, Any]) -> list[Config]:
    """Each layer's `rope_parameters`. Gemma 3 has one set for each type of layer."""
    text = text_config(config)
    rope, kinds = text["rope_parameters"], text.get("layer_types")
    return [rope.get(kind, rope) for kind in kinds or [FULL] * text["num_hidden_layers"]]


@functools.lru_cache(maxsize=8)
def _translate(serialised: str) -> Config:
    config = json.loads(serialised)
    text = config.get("text_config") or config
    _check_quantisation(config)
    if not is_verified(config):
        text.update({k: v for k, v in _old_spelling(text).items() if text.get(k) is None})
        return config

    family, parsed = family_of(config), _parse(config)
    settings = _settings(getattr(parsed, "text_config", parsed))
    tied = parsed.tie_word_embeddings
    if not family.saved_head_wins:  # transformers 4 keeps this key in `text_config`
        tied = tied or text.get("tie_word_embeddings", False)
    config["tie_word_embeddings"] = settings["tie_word_embeddings"] = bool(tied)
    rope = settings["rope_parameters"]
    for parameters in (rope, rope.get(FULL, {}), rope.get(SLIDING, {})):
        parameters.pop("type", None)  # the old name of `rope_type`, which mlx-lm would prefer
    text.update(settings)
    text.update(_old_spelling(text))
    if not text.get("head_dim"):
        text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    if family.full_attention_key:
        text[family.full_attention_key] = _full_attention_interval(text["layer_types"])
    if family.image_processor and (tower := config.get("vision_config")):
        stated = _settings(parsed.vision_config)
        _check_choices(stated.pop("rope_parameters", None) or {}, {"rope_theta": (10_000,)})
        tower.update(stated)
        if family.image_processor == "qwen":  # mlx-vlm refuses the name that transformers 5 saves
            tower["model_type"] = config["model_type"]
        _check_choices(tower, family.tower_supports)
    if family.top_level_keys == "all":
        config.update({key: text[key] for key in (*settings, *_old_spelling(text))})
    elif family.top_level_keys:
        config[family.top_level_keys] = text[family.top_level_keys]
    _check_text(config, family)
    return config


def _parse(config: Config) -> Any:
    """transformers' config object. Its classes for these families run none of the model's code."""
    from transformers import CONFIG_MAPPING, logging

    parser, config = CONFIG_MAPPING[config["model_type"]], copy.deepcopy(config)
    if "text_config" in parser.sub_configs and not config.get("text_config"):
        outer = ("model_type", "text_config", "vision_config")
        config["text_config"] = {key: value for key, value in config.items() if key not in outer}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        return parser.from_dict(config)
    finally:
        logging.set_verbosity(verbosity)


def _settings(parsed: Any) -> Config:
    """The values of the keys that a config's class declares, except for token ids."""
    from transformers import PreTrainedConfig

    declared = type(parsed)().to_dict().keys() - PreTrainedConfig().to_dict().keys()
    # transformers saves some keys under an alias, such as `num_local_experts` for `num_experts`.
    declared |= {name for name, alias in parsed.attribute_map.items() if alias in declared}
    return {
        key: getattr(parsed, key)
        for key in sorted(declared)
        if not key.startswith("_") and not key.endswith("token_id") and hasattr(parsed, key)
    }


def _old_spelling(text: Config) -> Config:
    """The keys with which transformers 4 says what `rope_parameters` says."""
    parameters = text.get("rope_parameters")
    if not isinstance(parameters, dict):
        return {}
    scaling = dict(parameters.get(FULL) or parameters)
    keys = {k: scaling.pop(k) for k in ("rope_theta", "partial_rotary_factor") if k in scaling}
    if local := (parameters.get(SLIDING) or {}).get("rope_theta"):
        keys["rope_local_base_freq"] = local
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    scaling |= {"rope_type": kind, "type": kind}
    if kind == "longrope" and ORIGINAL_CONTEXT in text:  # Phi-3's old class allows no other keys
        del scaling["rope_type"]
        scaling.pop(ORIGINAL_CONTEXT, None)
    is_needed = kind != "default" or "mrope_section" in scaling
    return keys | {"rope_scaling": scaling if is_needed else None}


def _full_attention_interval(kinds: list[str]) -> int:
    interval = kinds.index(FULL) + 1 if FULL in kinds else 0
    if not interval or any((k == FULL) != (n % interval == 0) for n, k in enumerate(kinds, 1)):
        raise _UnsupportedError("layer_types whose full attention does not repeat regularly")
    return interval


def _check_text(config: Config, family: Family) -> None:
    text = text_config(config)
    _check_choices(text, {**_EVERY_FAMILY_SUPPORTS, **(family.supports or {})})
    if not family.reads_head_dim:
        _check_choices(text, {"head_dim": (text["hidden_size"] // text["num_attention_heads"],)})
    for cap in ("attn_logit_softcapping", "final_logit_softcapping") * family.has_soft_caps:
        if not text[cap]:
            raise _UnsupportedError(f"{cap} = {json.dumps(text[cap])}")
    for kind in () if family.full_attention_key else text.get("layer_types") or ():
        _check_choices({"layer_types": kind}, {"layer_types": (FULL, SLIDING)})
    for rope in layer_ropes(config):
        _check_choices(rope, {"rope_type": family.rope_types, "truncate": (True,)})
        if not family.has_partial_rope:
            _check_choices(rope, {"partial_rotary_factor": (1, None)})


def _check_choices(settings: Config, choices: Choices) -> None:
    for key, allowed in choices.items():
        if key in settings and settings[key] not in allowed:
            raise _UnsupportedError(f"{key} = {json.dumps(settings[key])}")


def _check_quantisation(config: Config) -> None:
    """Refuses a quantisation method that MLX cannot run.

    mlx-lm ignores a `quantization_config` that it does not know, and loads the raw tensors.
    """
    scheme = text_config(config).get("quantization_config") or config.get("quantization_config")
    if config.get("quantization") or not scheme or not is_verified(config):
        return
    method = scheme.get("quant_method")
    is_mxfp8 = scheme.get("scale_fmt") == "ue8m0" and scheme.get("weight_block_size") == [32, 32]
    if method not in _QUANT_METHODS and not (method == "fp8" and is_mxfp8):
        raise _UnsupportedError(f"quant_method = {json.dumps(method)}")
    if method in ("awq", "gptq"):
        _check_choices(scheme, {"bits": (4,), "desc_act": (False, None)})
