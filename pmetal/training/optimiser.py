"""AdamW as TRL sets it up, on float32 master weights, with clipping and a schedule."""

import math
from dataclasses import dataclass

import mlx.core as mx
import mlx.optimizers

from pmetal.checkpoints.store import Checkpoint
from pmetal.config.sections import WeightSettings
from pmetal.errors import RunError
from pmetal.models.tensors import Tensors

_MOST_SKIPS = 8  # consecutive skipped updates that end the run


@dataclass(frozen=True)
class OptimiserState:
    """The master weights and Adam's moments. It is immutable, so it also serves as a snapshot."""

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
    """Applies gradients to its `state`, and skips an update that is not finite."""

    def __init__(self, state: OptimiserState, settings: WeightSettings, total_steps: int) -> None:
        self.state = state
        self._settings, self._total_steps = settings, total_steps
        self._skips = 0

    def rate(self, step: int) -> float:
        """Returns the learning rate. The last warm-up step has the peak rate, and none has 0."""
        peak, warmup = self._settings.learning_rate, self._settings.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        done = (step - warmup - 1) / (self._total_steps - warmup)
        shape = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return peak * shape[self._settings.lr_schedule]

    def apply(self, gradients: Tensors, step: int) -> float | None:
        """Makes one update, and returns the gradient's norm before clipping.

        If the norm or the result is not finite, it changes nothing and returns None. The norm
        overflows above 1.8e19, as Adam's second moment would; no sound reward gets near that.
        """
        norm = math.sqrt(float(mx.stack([mx.square(g).sum() for g in gradients.values()]).sum()))
        state = self._updated(gradients, norm, step) if math.isfinite(norm) else None
        if state is None:
            self._skips += 1
            if self._skips == _MOST_SKIPS:
                raise RunError(
                    f"The gradient or the new weights were not finite in {_MOST_SKIPS} updates in "
                    "a row. If the rewards are huge, scale them down or use --scale-rewards. "
                    "Otherwise lower --learning-rate, or use --dtype bfloat16 or float32."
                )
            return None
        if norm:  # a minibatch with no gradient does not show that training has recovered
            self._skips = 0
        self.state = state
        return norm

    def _updated(self, gradients: Tensors, norm: float, step: int) -> OptimiserState | None:
        """Returns the state after a clipped AdamW update, or None if it is not finite."""
        if 0 < (most := self._settings.max_grad_norm) < norm:
            gradients = {name: g * (most / (norm + 1e-6)) for name, g in gradients.items()}

        # TRL uses bias correction and no weight decay. MLX's defaults are the opposite, and make
        # the early updates up to six times as large.
        adam = mlx.optimizers.AdamW(self.rate(step), weight_decay=0.0, bias_correction=True)
        old, weights, m, v = self.state, {}, {}, {}
        adam.state["step"] = mx.array(old.updates + 1, mx.uint64)
        for name, weight in old.weights.items():
            moments = {"m": old.m[name], "v": old.v[name]}
            weights[name] = adam.apply_single(gradients[name], weight, moments)
            m[name], v[name] = moments["m"], moments["v"]
        # A first moment that is not finite shows in its weight. An infinite second one does not.
        is_finite = mx.stack([mx.isfinite(x).all() for x in (*weights.values(), *v.values())]).all()
        mx.eval(weights, m, v, is_finite)
        return OptimiserState(weights, m, v, old.updates + 1) if is_finite else None
