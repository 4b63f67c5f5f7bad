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
from pmetal.models.families import FULL, SLIDING, Choices, Family, family_of, is_verified

Config = dict[str, Any]

ORIGINAL_CONTEXT = "original_max_position_embeddings"
_EVERY_FAMILY_SUPPORTS: Choices = {
    "is_causal": (True, None),
    "use_bidirectional_attention": (False, None),
    "per_layer_config": (None, {}),
}
_QUANT_METHODS = ("awq", "gptq", "bitnet", "compressed-tensors", "modelopt", "mxfp4", "mxfp8")


class _UnsupportedError(Exception):
    """Its message names a setting that MLX cannot compute."""

    def __init__(self, setting: str, remedy: str = "Choose another model.") -> None:
        super().__init__(setting)
        self.remedy = remedy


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
            f"cannot compute. {error.remedy}"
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
    """Each layer's `rope_parameters`. Some families have one set for each type of layer."""
    text = text_config(config)
    rope, kinds = text["rope_parameters"], text.get("layer_types")
    return [rope.get(kind, rope) for kind in kinds or [FULL] * text["num_hidden_layers"]]


@functools.lru_cache(maxsize=8)
def _translate(serialised: str) -> Config:
    config = json.loads(serialised)
    text, family = config.get("text_config") or config, family_of(config)
    _check_quantisation(config)
    if not is_verified(config):
        if family.has_old_spelling:
            text.update({k: v for k, v in _old_spelling(text).items() if text.get(k) is None})
        return config

    parsed = _parse(config)
    parsed_text = getattr(parsed, "text_config", parsed)
    settings = _settings(parsed_text)
    tied = _is_tied(config, parsed, family)
    config["tie_word_embeddings"] = settings["tie_word_embeddings"] = tied
    settings["rope_parameters"] = _rope_parameters(text, settings["rope_parameters"])
    text.update(settings)
    text.update({ours: text[theirs] for ours, theirs in family.copied_keys.items()})
    if family.has_old_spelling:
        text.update(_old_spelling(text))
    if family.has_global_heads:
        text.update(_global_heads(parsed_text.to_dict()))
        text.pop("per_layer_config", None)
    if "conv" in family.layer_types:  # transformers prefers `layer_types`, and mlx-lm this key
        text["full_attn_idxs"] = [n for n, kind in enumerate(text["layer_types"]) if kind == FULL]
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
    values = vars(parsed)  # `getattr` refuses a key that some layers override
    values = values | {
        name: values[to] for name, to in parsed.attribute_map.items() if to in values
    }
    return {
        key: values[key]
        for key in sorted(declared & values.keys())
        if not key.startswith("_") and not key.endswith("token_id")
    }


def _is_tied(config: Config, parsed: Any, family: Family) -> bool:
    key = "tie_word_embeddings"
    if family.text_config_ties:  # the outer class's default would discard a saved head
        return bool(text_config(config).get(key))
    # transformers 4 keeps this key in `text_config`.
    inner = not family.saved_head_wins and (config.get("text_config") or {}).get(key)
    return bool(parsed.tie_word_embeddings or inner)


def _rope_parameters(written: Config, parsed: Config) -> Config:
    # Early releases of transformers 5 saved one set for OLMo 3, which later ones would ignore.
    if FULL in parsed and "rope_type" in (own := written.get("rope_parameters") or {}):
        parsed = {SLIDING: parsed[SLIDING], FULL: own.get(FULL) or parsed[FULL] | own}
    for parameters in (parsed, parsed.get(FULL, {}), parsed.get(SLIDING, {})):
        parameters.pop("type", None)  # the old name of `rope_type`, which mlx-lm would prefer
    return parsed


def _global_heads(saved: Config) -> Config:
    """Gemma 4's own keys for what transformers saves as `per_layer_config`."""
    usual = {key: saved[key] for key in ("head_dim", "num_key_value_heads")}
    changes = {int(n): own for n, own in (saved.get("per_layer_config") or {}).items()}
    layers = [usual | changes.get(n, {}) for n in range(saved["num_hidden_layers"])]
    head_dim, kv_heads = (layers[-1][key] for key in usual)  # the last layer has full attention
    full = usual | {"head_dim": head_dim}
    if saved["attention_k_eq_v"]:
        full["num_key_value_heads"] = kv_heads
    if layers != [full if kind == FULL else usual for kind in saved["layer_types"]]:
        raise _UnsupportedError(f"per_layer_config = {json.dumps(changes):.200}")
    return {"global_head_dim": head_dim, "num_global_key_value_heads": kv_heads}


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
    for key in family.required_keys:
        if not text[key]:
            raise _UnsupportedError(f"{key} = {json.dumps(text[key])}")
    for kind in text.get("layer_types") or ():
        _check_choices({"layer_types": kind}, {"layer_types": family.layer_types})
    for rope in layer_ropes(config):
        _check_choices(rope, {"rope_type": family.rope_types})
        if FULL in text["rope_parameters"]:  # transformers ignores the key in a layer type's set
            _check_choices(rope, {"truncate": (True,)})
        if family.has_one_rope_theta and rope["rope_theta"] != text["rope_theta"]:
            raise _UnsupportedError("a rope_theta that is not that of its sliding layers")
        if not family.has_partial_rope and rope["rope_type"] != "proportional":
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
        raise _UnsupportedError(
            f"quant_method = {json.dumps(method)}",
            "Choose a copy of the model in bfloat16, or one that MLX has quantised.",
        )
    if method in ("awq", "gptq"):
        _check_choices(scheme, {"bits": (4,), "desc_act": (False, None)})
