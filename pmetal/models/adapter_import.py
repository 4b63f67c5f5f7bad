"""Reads a LoRA adapter made by pmetal, mlx-lm or PEFT, and refuses variants such as DoRA."""

import math
import re
import typing
from collections import defaultdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from pmetal.errors import InputError
from pmetal.models.adapter import CONFIG_FILE, WEIGHTS_FILE, Adapter
from pmetal.models.experts import JOINED, Factors, JoinedAdapter
from pmetal.models.files import inside, read_config
from pmetal.models.folder_checks import HOLDS_GGUF
from pmetal.models.tensors import Tensors

PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."

_PEFT_TENSOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_([AB])\.weight")
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)")
# With any of these, a layer is no longer the base's plus B @ A.
_PEFT_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
# Those that `target_parameters` may name, in the order in which PEFT wraps them.
_PARAMETERS = ("weight", JOINED, "down_proj")
_SAME_BASE_INITS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others change it
_REMEDY = "Merge it into its base model with the tool that made it, and give that as --model."


def read_adapter(folder: Path) -> Adapter:
    folder = folder.expanduser()
    if not (folder / CONFIG_FILE).is_file():
        if any(folder.glob("*.gguf")):
            raise InputError(f"{folder} {HOLDS_GGUF}")
        raise InputError(f"{folder} has no {CONFIG_FILE}. Give a run's folder, or an adapter's.")
    config = read_config(folder, CONFIG_FILE)
    try:
        return _from_peft(folder, config) if "peft_type" in config else _from_mlx(folder, config)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise InputError(
            f"The adapter in {folder} is incomplete or inconsistent ({error!r}). Save it again."
        ) from None


def _from_mlx(folder: Path, config: dict[str, Any]) -> Adapter:
    """The tensors say which layers are adapted, whatever `num_layers` and `keys` were."""
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise _not_plain(folder, f"fine_tune_type {kind}")
    weights = _load(folder, WEIGHTS_FILE)
    for name in weights:
        if not name.endswith((".lora_a", ".lora_b")) or "embed" in name:
            raise _not_plain(folder, name)
    adapter = Adapter(weights, _positive(config["lora_parameters"]["scale"]))
    for layer in {name.rpartition(".")[0] for name in weights}:
        a, b = weights[f"{layer}.lora_a"], weights[f"{layer}.lora_b"]
        if not a.shape[1] == b.shape[0 if b.ndim == 2 else 2] == adapter.rank:
            raise ValueError(f"{layer} is not of rank {adapter.rank}")
    return adapter


def _from_peft(folder: Path, config: dict[str, Any]) -> Adapter:
    """Gives all layers one rank and scale, by padding with zeros and by rescaling each B."""
    if config["peft_type"] != "LORA":
        raise _not_plain(folder, f"peft_type {config['peft_type']}")
    if (init := config.get("init_lora_weights", True)) not in _SAME_BASE_INITS:
        raise _not_plain(folder, f"init_lora_weights {init}")
    if variant := next(filter(config.get, _PEFT_VARIANTS), None):
        raise _not_plain(folder, variant)
    for target in config.get("target_parameters") or ():
        if str(target).rpartition(".")[2] not in _PARAMETERS:
            raise _not_plain(folder, f"target_parameters {target}")

    factors: dict[str, Tensors] = defaultdict(dict)
    for name, weight in _load(folder, PEFT_WEIGHTS_FILE).items():
        if not (found := _PEFT_TENSOR.fullmatch(name)) or weight.ndim != 2:
            raise _not_plain(folder, name)
        factors[found[1]][found[2]] = weight
    pairs = dict(_by_target(config, layer, pair["A"], pair["B"]) for layer, pair in factors.items())
    rank = max(a.shape[-2] for a, _ in pairs.values())
    scale = _peft_scale(config, "", rank)

    weights: Tensors = {}
    experts: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for target, (a, b) in pairs.items():
        b = b * (_peft_scale(config, target, a.shape[-2]) / scale)
        spare, whole = (0, rank - a.shape[-2]), [(0, 0)] * (a.ndim - 1)
        a, b = mx.pad(a, [*whole[1:], spare, (0, 0)]), mx.pad(b, [*whole, spare])
        layer = target.removesuffix(".weight")
        layer = layer.replace("model.language_model.", "language_model.model.")
        if a.ndim == 3:
            weights[f"{layer}.lora_a"], weights[f"{layer}.lora_b"] = a, b
        elif expert := _EXPERT.fullmatch(layer):
            stacked, number = f"{expert[1]}.switch_mlp.{expert[3]}", int(expert[2])
            experts[f"{stacked}.lora_a"][number], experts[f"{stacked}.lora_b"][number] = a, b
        else:
            weights[f"{layer}.lora_a"], weights[f"{layer}.lora_b"] = a.T, b.T
    for name, each in experts.items():
        weights[name] = mx.stack([each[number] for number in range(len(each))])
    is_joined = any(target.endswith(f".experts.{JOINED}") for target in pairs)
    return (JoinedAdapter if is_joined else Adapter)(weights, scale)


def _by_target(config: dict[str, Any], layer: str, a: mx.array, b: mx.array) -> tuple[str, Factors]:
    """The module or parameter that a pair adapts, and the pair, with an axis for any experts."""
    if a.shape[0] != b.shape[1]:
        raise ValueError(f"the two halves of {layer} differ in rank")
    module, depth = re.subn(r"\.base_layer", "", layer)
    endings = tuple(f".{target}" for target in config.get("target_parameters") or ())
    paths = [f"{module}.{name}" for name in _PARAMETERS if f".{module}.{name}".endswith(endings)]
    # A short name such as `down_proj` is a parameter of the experts, but a module of an MLP.
    paths = [path for path in paths if path.endswith(".weight") != module.endswith(".experts")]
    if not paths and not depth:
        return layer, (a, b)
    if depth >= len(paths):
        raise ValueError(f"target_parameters has nothing for {layer}")
    if (path := paths[-1 - depth]).endswith(".weight"):
        return path, (a, b)
    rank = _by_pattern(config, "rank_pattern", path, config["r"])
    return path, (a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1))


def _peft_scale(config: dict[str, Any], layer: str, rank: int) -> float:
    alpha = _positive(_by_pattern(config, "alpha_pattern", layer, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _by_pattern(config: dict[str, Any], name: str, layer: str, default: Any) -> Any:
    patterns = (config.get(name) or {}).items() if layer else ()
    return next((v for key, v in patterns if re.fullmatch(rf"(.*\.)?({key})", layer)), default)


def _positive(number: Any) -> float:
    if not 0 < number < math.inf:
        raise ValueError(f"its scale or alpha is {number}")
    return float(number)


def _load(folder: Path, name: str) -> Tensors:
    path = inside(folder, name)
    if not path.exists() and (folder / "adapter_model.bin").exists():
        raise InputError(
            f"{folder} has only adapter_model.bin, a pickle, which could run code and is never "
            "loaded. Save the adapter again with PEFT, in safetensors."
        )
    try:
        stored = typing.cast(Tensors, mx.load(str(path)))
        weights = {name: weight.astype(mx.float32) for name, weight in stored.items()}
        mx.eval(weights)
    except (RuntimeError, ValueError, OSError):
        raise InputError(f"{path} is missing or damaged. Copy the adapter again.") from None
    if not weights or not all(mx.isfinite(weight).all() for weight in weights.values()):
        raise InputError(f"{path} is empty, or has values that are not finite. Use an earlier one.")
    return weights


def _not_plain(folder: Path, feature: str) -> InputError:
    return InputError(f"{folder} is not plain LoRA on linear layers: it has {feature}. {_REMEDY}")
