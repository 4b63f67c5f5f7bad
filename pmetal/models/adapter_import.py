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
from pmetal.models.files import inside, read_config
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
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_SAME_BASE_INITS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others change it
_REMEDY = "Merge it into its base model with the tool that made it, and give that as --model."


def read_adapter(folder: Path) -> Adapter:
    folder = folder.expanduser()
    if not (folder / CONFIG_FILE).is_file():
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

    factors: dict[str, Tensors] = defaultdict(dict)
    for name, weight in _load(folder, PEFT_WEIGHTS_FILE).items():
        if not (found := _PEFT_TENSOR.fullmatch(name)) or weight.ndim != 2:
            raise _not_plain(folder, name)
        factors[found[1]][found[2]] = weight
    rank = max(pair["A"].shape[0] for pair in factors.values())
    scale = _peft_scale(config, "", rank)

    weights: Tensors = {}
    experts: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for layer, pair in factors.items():
        a, b = pair["A"], pair["B"]  # [rank, inputs], [outputs, rank]
        if a.shape[0] != b.shape[1]:
            raise ValueError(f"the two halves of {layer} differ in rank")
        b = b * (_peft_scale(config, layer, a.shape[0]) / scale)
        spare = rank - a.shape[0]
        a, b = mx.pad(a, [(0, spare), (0, 0)]), mx.pad(b, [(0, 0), (0, spare)])
        layer = layer.replace("model.language_model.", "language_model.model.")
        if expert := _EXPERT.fullmatch(layer):
            stacked, number = f"{expert[1]}.switch_mlp.{expert[3]}", int(expert[2])
            experts[f"{stacked}.lora_a"][number], experts[f"{stacked}.lora_b"][number] = a, b
        else:
            weights[f"{layer}.lora_a"], weights[f"{layer}.lora_b"] = a.T, b.T
    for name, each in experts.items():
        weights[name] = mx.stack([each[number] for number in range(len(each))])
    return Adapter(weights, scale)


def _peft_scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items() if layer else ()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha = _positive(next(alphas, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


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
