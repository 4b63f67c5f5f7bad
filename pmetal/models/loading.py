"""Loads a text model as a policy, on the packed path if that gives the model's own logits."""

import contextlib
import copy
import logging
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path
from mlx_lm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models.building import build_model
from pmetal.models.config import Config, mlx_config, text_config
from pmetal.models.context import context_length
from pmetal.models.corrections import correct_model, limited_to
from pmetal.models.fallback import FallbackModel
from pmetal.models.families import is_verified
from pmetal.models.files import read_config
from pmetal.models.internals import NotPackableError
from pmetal.models.lora import LoRAState
from pmetal.models.pack import Pack
from pmetal.models.packed import PackedModel
from pmetal.models.policy import Policy
from pmetal.models.trial import choose_path
from pmetal.ops import device
from pmetal.records import Group, Problem, Prompt, Turn

logger = logging.getLogger(__name__)

QLORA = {"bits": 4, "group_size": 64}
# What MLX's libraries raise for a config or weights that they cannot use.
LOAD_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    OSError,
)
_OFTEN_MISREAD = (
    *("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "tie_word_embeddings"),
    *("sliding_window_pattern", "full_attention_interval", "query_pre_attn_scalar", "rms_norm_eps"),
)


def load_policy(
    folder: Path, settings: ModelSettings, quantise: bool = False, longest: int | None = None
) -> Policy:
    """Loads the frozen model, with no adapter. `quantise` takes a float model to 4 bits.

    `longest` is the most tokens that it will be given in one sequence.
    """
    written = read_config(folder)
    config, trust = mlx_config(written, settings.model), settings.trust_remote_code
    try:
        model, _ = load_model(
            folder, lazy=True, model_config=copy.deepcopy(config), trust_remote_code=trust
        )
    except LOAD_ERRORS as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"mlx-lm cannot load {settings.model}: {reason} Choose a causal language model that "
            "it supports, or download the files again if they are damaged."
        ) from None
    check_rope_is_read(model, config, settings.model)
    limited = limited_to(config, longest)
    warn_of_misreading(
        "mlx-lm", settings.model, _misread(model, written), correct_model(model, limited)
    )
    prepare_weights(model, settings.dtype, model if quantise else None)
    return Policy(
        _on_its_path(model, limited), None if limited is config else context_length(limited)
    )


def check_rope_is_read(model: nn.Module, config: Config, name: str) -> None:
    """Refuses RoPE scaling that mlx-lm would drop, in a family that pmetal cannot correct."""
    if is_verified(config) or (kind := _rope_type(text_config(config))) == "default":
        return
    if (read := _arguments(model)) and not any(
        "rope_" in key and isinstance(value, dict) for key, value in read.items()
    ):
        raise InputError(
            f"{name} has {kind} RoPE scaling in its config.json, which mlx-lm's "
            f"{config['model_type']} model ignores. Choose another model."
        )


def warn_of_misreading(library: str, name: str, misread: list[str], ignored: list[str]) -> None:
    """Warns of config keys that `library` misreads, which an export fixes, or ignores."""
    if misread:
        logger.warning(
            "%s alone would misread the config.json of %s (%s). pmetal reads it as transformers "
            "does. To use the result in %s, run `pmetal export --format mlx`.",
            *(library, name, ", ".join(misread), library),
        )
    if ignored:
        logger.warning(
            "pmetal applies the %s of %s as transformers does, but %s alone does not. To use the "
            "result as it was trained, run it in pmetal or transformers.",
            *(" and ".join(ignored), name, library),
        )


def _misread(model: nn.Module, written: Config) -> list[str]:
    """The settings that mlx-lm would get wrong if it read the config as it was written."""
    if "model_file" in written:
        return []
    try:
        theirs, ours = _arguments(build_model(written)), _arguments(model)
    except LOAD_ERRORS:
        return ["it would not load"]
    keys = [key for key in _OFTEN_MISREAD if theirs.get(key) != ours.get(key)]
    return keys + ["rope_scaling"] * (_rope_type(theirs) != _rope_type(ours))


def _arguments(model: nn.Module) -> Config:
    """The settings that mlx-lm took from the config for the language model."""
    return getattr(getattr(getattr(model, "language_model", model), "args", None), "__dict__", {})


def _rope_type(settings: Config) -> str:
    scaling = settings.get("rope_scaling") or {}
    return scaling.get("rope_type") or scaling.get("type") or "default"


def prepare_weights(model: nn.Module, dtype: str, quantise: nn.Module | None) -> None:
    """Reads, casts and freezes a lazily loaded model, and quantises its part `quantise`.

    Each tensor is read from disk before the GPU gets work that needs it. Metal aborts a process
    whose GPU has waited about five seconds, which a large tensor on an external disk can take.
    """
    stored = {path: module.weight for path, module in model.named_modules() if "weight" in module}
    if quantise is not None:
        quantise_model(quantise)
    if dtype == "auto" and mx.default_device() == mx.cpu:
        dtype = "float32"  # MLX uses BLAS for float32 only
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
    """Quantises to 4 bits for `--train-mode qlora`. Layers that are quantised already stay so."""

    def fits(path: str, module: nn.Module) -> bool:
        return (
            hasattr(module, "to_quantized") and module.weight.shape[-1] % QLORA["group_size"] == 0
        )

    nn.quantize(model, class_predicate=fits, **QLORA)


def _on_its_path(model: nn.Module, config: Config) -> PackedModel | FallbackModel:
    choice = choose_path(config)
    reason = choice.reason or "with its real weights, it does not give its own logits when packed"
    if choice.path == "packed":
        # Loading may have put other layers in, which the shrunken copy did not have.
        with contextlib.suppress(NotPackableError, *LOAD_ERRORS):
            if _gives_the_models_logits(network := PackedModel(model, LoRAState())):
                return network
    logger.warning(
        "This %s model takes the slower fallback path%s, since %s. Shared prompts, the lean head, "
        "quantised KV and speculation are off.",
        *(config["model_type"], "" if choice.path == "batched" else ", unbatched", reason),
    )
    return FallbackModel(model, LoRAState(), is_batched=choice.path == "batched")


def _gives_the_models_logits(network: PackedModel) -> bool:
    """Checks on four tokens that the real model agrees too, as its shrunken copy did."""
    ids = (1, 2, 3, 4)
    group = Group(Problem(""), Prompt(ids[:2], ""), ())
    pack = Pack([(group, [Turn(ids[:2], (*ids[2:], 0), ())])])
    expected = network.model(mx.array([ids]))[0]
    ours = network.head(network.hidden(pack.ids, pack)).astype(mx.float32)
    error = mx.linalg.norm(ours - expected) / mx.linalg.norm(expected.astype(mx.float32))
    # From the M5 on, a GPU keeps 10 bits of a float32 factor, so each product is off by 1e-3.
    is_exact = expected.dtype == mx.float32 and not device.on_gpu()
    return bool(error < (1e-3 if is_exact else 0.1))
