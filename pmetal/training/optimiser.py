"""AdamW as TRL sets it up, on float32 master weights, with clipping and a schedule."""

import math
from dataclasses import dataclass

import mlx.core as mx

from pmetal.checkpoints.store import Checkpoint
from pmetal.config.sections import WeightSettings
from pmetal.errors import RunError
from pmetal.models.flat import FlatTensors
from pmetal.models.tensors import Tensors
from pmetal.ops.logprob import lane_sums

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_LARGEST = 3.4e38  # of float32, to the few digits that a compiled kernel's constants have
_MOST_SKIPS = 8  # consecutive skipped updates that end the run


@dataclass(frozen=True)
class OptimiserState:
    """The master weights and Adam's moments. It is immutable, so it also serves as a snapshot."""

    weights: FlatTensors
    m: FlatTensors
    v: FlatTensors
    updates: int = 0

    @classmethod
    def fresh(cls, weights: Tensors) -> "OptimiserState":
        master = FlatTensors.in_float32(weights)
        mx.eval(master.buffers)
        zeros = FlatTensors(master.layout, master.layout.zeros())
        return cls(master, zeros, zeros)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "OptimiserState":
        """Empties the checkpoint's own tensors, or the run would hold the state twice."""
        weights, m, v = (_taken(checkpoint.tensors[name]) for name in ("weights", "m", "v"))
        return cls(weights, m, v, checkpoint.state.updates)

    def tensors(self) -> dict[str, Tensors]:
        """Returns the contents of a checkpoint's files."""
        return {"weights": self.weights, "m": self.m, "v": self.v}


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
        buffers = self.state.weights.layout.flatten(gradients)
        norm = math.sqrt(float(mx.stack([lane_sums(mx.square(g)[None]) for g in buffers]).sum()))
        state = self._updated(buffers, norm, step) if math.isfinite(norm) else None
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

    def _updated(self, gradients: list[mx.array], norm: float, step: int) -> OptimiserState | None:
        """Returns the state after a clipped AdamW update, or None if it is not finite."""
        old, most = self.state, self._settings.max_grad_norm
        clip = most / (norm + 1e-6) if 0 < most < norm else 1.0
        first, second = (1 - beta ** (old.updates + 1) for beta in _BETAS)  # bias corrections
        factors = [mx.array(x, mx.float32) for x in (clip, self.rate(step) / first, second**-0.5)]
        new = []
        for arrays in zip(
            gradients, old.weights.buffers, old.m.buffers, old.v.buffers, strict=True
        ):
            *buffers, finite = _adam(*arrays, *factors)
            is_finite = finite.all()
            mx.eval(buffers, is_finite)  # one at a time, or MLX would hold the temporaries of all
            if not is_finite:
                return None
            new.append(buffers)
        weights, m, v = (FlatTensors(old.weights.layout, x) for x in zip(*new, strict=True))
        return OptimiserState(weights, m, v, old.updates + 1)


@mx.compile
def _adam(
    gradient: mx.array,
    weight: mx.array,
    m: mx.array,
    v: mx.array,
    clip: mx.array,
    rate: mx.array,
    v_correction: mx.array,
) -> list[mx.array]:
    """Returns the new weight and moments, and where they are finite. TRL has no weight decay."""
    gradient = gradient * clip
    m = _BETAS[0] * m + (1 - _BETAS[0]) * gradient
    v = _BETAS[1] * v + (1 - _BETAS[1]) * mx.square(gradient)
    weight = weight - rate * m / (mx.sqrt(v) * v_correction + _EPSILON)
    # A first moment that is not finite shows in its weight. An infinite second one does not.
    return [weight, m, v, (mx.abs(weight) <= _LARGEST) & (v <= _LARGEST)]


def _taken(tensors: Tensors) -> FlatTensors:
    flat = FlatTensors.in_float32(tensors)
    tensors.clear()
    mx.eval(flat.buffers)
    return flat
