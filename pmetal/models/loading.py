"""From a model's folder to a policy, on the fast route if that gives the model's own logits."""

import logging
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path
from mlx_lm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models.families import can_pack
from pmetal.models.lora import LoRAState
from pmetal.models.pack import Pack
from pmetal.models.packed import PackedModel
from pmetal.models.policy import Policy
from pmetal.models.unbatched import UnbatchedModel
from pmetal.ops import device
from pmetal.records import Group, Problem, Prompt, Turn

logger = logging.getLogger(__name__)

QLORA = {"bits": 4, "group_size": 64}


def load_policy(folder: Path, settings: ModelSettings, quantise: bool = False) -> Policy:
    """The frozen model, with no adapter. `quantise` takes a float one to 4 bits."""
    try:
        model, config = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    except (ValueError, TypeError, KeyError, RuntimeError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"mlx-lm cannot load {settings.model}: {reason} Choose a causal language model that "
            "it supports, or download the files again if they are damaged."
        ) from None
    prepare_weights(model, settings.dtype, model if quantise else None)
    return Policy(_route(model, config))


def prepare_weights(model: nn.Module, dtype: str, quantise: nn.Module | None) -> None:
    """Quantises the given part, casts, freezes and reads a lazily loaded model, a tensor at a time.

    Each is read before the GPU is asked to work on it: Metal aborts a process whose GPU has waited
    some five seconds, as it would for an embedding on an external disk.
    """
    stored = {path: module.weight for path, module in model.named_modules() if "weight" in module}
    if quantise is not None:
        quantise_model(quantise)
    if dtype == "auto" and mx.default_device() == mx.cpu:
        dtype = "float32"  # the only type that reaches BLAS
    castable = getattr(model, "cast_predicate", None) or (lambda path: True)

    def read(path: str, weight: mx.array) -> mx.array:
        mx.eval(weight)
        if dtype != "auto" and mx.issubdtype(weight.dtype, mx.floating) and castable(path):
            weight = weight.astype(getattr(mx, dtype))
            mx.eval(weight)
        return weight

    for path, module in model.named_modules():
        mx.eval(stored.pop(path, []))
        own = {name: x for name, x in module.parameters().items() if isinstance(x, mx.array)}
        module.update(tree_map_with_path(read, own))
    model.freeze()
    model.eval()
    mx.clear_cache()


def quantise_model(model: nn.Module) -> None:
    """What `--train-mode qlora` does at load. A quantised layer stays as it is."""

    def fits(path: str, module: nn.Module) -> bool:
        return (
            hasattr(module, "to_quantized") and module.weight.shape[-1] % QLORA["group_size"] == 0
        )

    nn.quantize(model, class_predicate=fits, **QLORA)


def _route(model: nn.Module, config: dict[str, Any]) -> PackedModel | UnbatchedModel:
    if can_pack(config):
        network = PackedModel(model, LoRAState())
        if _gives_the_models_logits(network):
            return network
    logger.warning(
        "This %s model takes the plain route: batched decoding, shared prompts, the chunked head, "
        "quantised KV and speculation are off.",
        config["model_type"],
    )
    return UnbatchedModel(model, LoRAState())


def _gives_the_models_logits(network: PackedModel) -> bool:
    """Catches a scaled or capped head, a rotary scheme that needs one offset, a changed mlx-lm."""
    ids = (1, 2, 3, 4)
    group = Group(Problem(""), Prompt(ids[:2], ""), ())
    pack = Pack([(group, [Turn(ids[:2], (*ids[2:], 0), ())])])
    expected = network.model(mx.array([ids]))[0]
    try:
        ours = network.head(network.hidden(pack.ids, pack)).astype(mx.float32)
    except (TypeError, ValueError, KeyError, AttributeError):
        return False
    error = mx.linalg.norm(ours - expected) / mx.linalg.norm(expected.astype(mx.float32))
    # From the M5 on, a GPU keeps 10 bits of a float32 factor, so each product is off by 1e-3.
    is_exact = expected.dtype == mx.float32 and not device.on_gpu()
    return bool(error < (1e-3 if is_exact else 0.1))
