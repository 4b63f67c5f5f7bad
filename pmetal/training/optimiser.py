"""AdamW as TRL sets it up, on float32 master weights, with clipping and a schedule."""

import math
from dataclasses import dataclass

import mlx.core as mx
import mlx.optimizers

from pmetal.checkpoints.store import Checkpoint
from pmetal.config.sections import WeightSettings
from pmetal.errors import RunError
from pmetal.models.tensors import Tensors

_MOST_SKIPS = 8  # in a row


@dataclass(frozen=True)
class OptimiserState:
    """Never changed in place, so holding on to one is a snapshot."""

    weights: Tensors
    m: Tensors
    v: Tensors
    updates: int = 0

    @classmethod
    def fresh(cls, weights: Tensors) -> "OptimiserState":
        master = {name: weight.astype(mx.float32) for name, weight in weights.items()}
        zeros = {name: mx.zeros_like(weight) for name, weight in master.items()}
        return cls(master, zeros, zeros)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "OptimiserState":
        weights, m, v = (checkpoint.tensors[name] for name in ("weights", "m", "v"))
        mx.eval(weights, m, v)
        return cls(weights, m, v, checkpoint.state.updates)


class Optimiser:
    def __init__(self, state: OptimiserState, settings: WeightSettings, total_steps: int) -> None:
        self.state = state
        self._settings, self._total_steps = settings, total_steps
        self._skips = 0

    def rate(self, step: int) -> float:
        """Warm-up ends at the peak, and no step has a rate of 0."""
        peak, warmup = self._settings.learning_rate, self._settings.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        done = (step - warmup - 1) / (self._total_steps - warmup)
        shape = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return peak * shape[self._settings.lr_schedule]

    def apply(self, gradients: Tensors, step: int) -> float | None:
        """Returns the norm before clipping; None if it is not finite, and then nothing changes."""
        norm = math.sqrt(float(mx.stack([mx.square(g).sum() for g in gradients.values()]).sum()))
        if not math.isfinite(norm):
            self._skips += 1
            if self._skips == _MOST_SKIPS:
                raise RunError(
                    f"The gradient was not finite {_MOST_SKIPS} times in a row. Lower "
                    "--learning-rate, or use --dtype bfloat16 or float32."
                )
            return None
        self._skips = 0
        if 0 < (most := self._settings.max_grad_norm) < norm:
            gradients = {name: g * (most / (norm + 1e-6)) for name, g in gradients.items()}

        # MLX's defaults are the opposite of TRL's, and move the weights six times as far at first.
        adam = mlx.optimizers.AdamW(self.rate(step), weight_decay=0.0, bias_correction=True)
        old, weights, m, v = self.state, {}, {}, {}
        adam.state["step"] = mx.array(old.updates + 1, mx.uint64)
        for name, weight in old.weights.items():
            moments = {"m": old.m[name], "v": old.v[name]}
            weights[name] = adam.apply_single(gradients[name], weight, moments)
            m[name], v[name] = moments["m"], moments["v"]
        mx.eval(weights, m, v)
        self.state = OptimiserState(weights, m, v, old.updates + 1)
        return norm
