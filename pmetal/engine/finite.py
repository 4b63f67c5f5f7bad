"""The error for logits that are NaN or infinite, with the likely cause in this model."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from pmetal.errors import RunError

_FLOAT16 = "float16 overflows above 65,504: use --dtype bfloat16."


class NotFinite(RunError):
    """A forward pass gave logits or log-probs that are NaN or infinite."""


def uses_float16(model: nn.Module) -> bool:
    weights = dict(tree_flatten(model.parameters()))
    return any(weight.dtype == mx.float16 for weight in weights.values())


def not_finite(model: nn.Module, symptom: str) -> NotFinite:
    """Builds the error. It reads every weight, so call it only after a failure."""
    return NotFinite(f"{symptom} are not finite (NaN or infinite). {_diagnose(model)}")


def _diagnose(model: nn.Module) -> str:
    weights = dict(tree_flatten(model.parameters()))
    trainable = dict(tree_flatten(model.trainable_parameters()))
    is_float16 = uses_float16(model)
    for name, weight in weights.items():
        if name not in trainable and not mx.isfinite(weight).all():
            damaged = f"Its weight {name} is not finite: download or convert the model again."
            return f"{damaged} If the file is sound, {_FLOAT16}" if is_float16 else damaged

    # An adapter has no effect while all its B matrices are zero, as they are at the start.
    adapter = [weight for name, weight in weights.items() if name.endswith("lora_b")]
    if any(weight.any() for weight in adapter):
        cause = "The adapter has probably diverged: train with a lower --learning-rate."
    elif trainable and not adapter:
        cause = "If the weights were updated, they have probably diverged: lower --learning-rate."
    elif is_float16:
        return f"The model runs in float16, and {_FLOAT16}"
    else:
        return "The weights or config.json are probably damaged: download or convert them again."
    return f"{cause} The model also runs in float16, and {_FLOAT16}" if is_float16 else cause
