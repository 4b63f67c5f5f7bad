"""Computes the gradient of each of a step's minibatches, and applies it to the policy."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from pmetal.distributed.world import World
from pmetal.engine.finite import not_finite, uses_float16
from pmetal.models.flat import FlatTensors
from pmetal.models.head import LOGIT_ROWS
from pmetal.models.pack import Pack
from pmetal.models.policy import Policy
from pmetal.models.tensors import Tensors
from pmetal.objective.batch import Batch, Sample
from pmetal.objective.loss import LossInputs, policy_loss
from pmetal.objective.presets import Algorithm
from pmetal.ops import cpu
from pmetal.ops.noise import key_of
from pmetal.records import Group, Metrics, mean
from pmetal.training.microbatch import microbatches, turns_by_group
from pmetal.training.optimiser import Optimiser

Sums = defaultdict[str, float]
_TOKEN_MEANS = ("kl", "entropy", "clip_ratio/region_mean", "sampling/logp_diff_mean")
# float16 holds only 6e-5 to 65,504 at full precision, so its backward pass needs loss scaling. The
# first scale suits most models. After an overflow the micro-batch is run again with the next one.
_LOSS_SCALES = tuple(2.0**exponent for exponent in range(8, -17, -4))
_SMALLEST_SLOPE = 1e-30  # avoids 0 / 0 when every token is clipped


@dataclass
class MicroBatch:
    """The completions of one forward and backward pass."""

    samples: list[Sample]
    pack: Pack
    inputs: LossInputs
    seed: int  # for dropout; fixed for a step, so that old and new log-probs use the same masks


@dataclass(frozen=True)
class Updater:
    """Makes a step's optimiser updates, with gradient accumulation over micro-batches."""

    policy: Policy
    optimiser: Optimiser
    algorithm: Algorithm
    world: World
    temperature: float = 1.0
    micro_batch_tokens: int = 2**30
    recompute: bool = False
    seed: int = 0
    logit_rows: int = LOGIT_ROWS
    teacher: Policy | None = None

    def step(self, batches: Sequence[Batch], step: int) -> Metrics:
        """Makes one update for each minibatch, and returns the step's training metrics."""
        began = time.perf_counter()
        updates = [self.micro_batches(batch, step) for batch in batches]
        sums: Sums = defaultdict(float)
        norms = []
        if self.teacher:
            as_teacher = replace(self, policy=self.teacher)
            for micro in (micro for micro_batches in updates for micro in micro_batches):
                micro.inputs = replace(micro.inputs, teacher=as_teacher._logprobs(micro))
        with self.policy.training():
            if self.algorithm.beta:
                with self.policy.as_reference():
                    for micro in (micro for micro_batches in updates for micro in micro_batches):
                        micro.inputs = replace(micro.inputs, reference=self._logprobs(micro))
            referenced = time.perf_counter()
            # In the first update the importance ratio is 1, so it needs no old log-probs.
            for micro in (micro for micro_batches in updates[1:] for micro in micro_batches):
                micro.inputs = replace(micro.inputs, old=self._logprobs(micro))
            for micro_batches in updates:
                norms.append(self.optimiser.apply(self.gradients(micro_batches, sums), step))
                self.policy.set_weights(self.optimiser.state.weights)

        totals: Sums = defaultdict(float)
        for name, value in (item for share in self.world.gather(sums) for item in share.items()):
            totals[name] += value
        return {
            "learning_rate": self.optimiser.rate(step),
            "loss": totals["loss"] / len(batches),
            "grad_norm": mean(norms),
            **{n: totals[n] / totals["tokens"] if n in totals else None for n in _TOKEN_MEANS},
            **(
                {"teacher/kl": totals["teacher/kl"] / (totals["tokens"] or 1)}
                if self.teacher
                else {}
            ),
            "update/skipped": norms.count(None),
            "update/positions": int(totals["positions"]),
            "time/reference_s": referenced - began if self._needs_every_sample else 0.0,
            "time/update_s": time.perf_counter() - referenced,
        }

    @property
    def _needs_every_sample(self) -> bool:
        """Whether a reference or a teacher gives a gradient even where the advantage is zero."""
        return bool(self.algorithm.beta or self.teacher)

    def divergence(self, groups: Sequence[Group]) -> float | None:
        """Estimates the KL from the starting policy, in nats per token, on two of each group.

        The estimate is k2, half the squared log-ratio. These samples are older than the policy, and
        k3 grows exponentially for one that training has since made unlikely. Returns None if all
        weights are trained and the starting ones are not kept.
        """
        samples = [Sample(g, c, 0.0, 0.0) for g in groups for c in g.completions[:2] if c.length]
        if not samples or (self.policy.lora_scale is None and self.policy.reference is None):
            return None
        drifts = []
        for part in microbatches(samples, self.micro_batch_tokens):
            micro = MicroBatch(part, Pack(turns_by_group(part)), LossInputs(), seed=0)
            now = self._logprobs(micro)
            with self.policy.as_reference():
                drifts.append(self._logprobs(micro) - now)
        return float(mx.square(mx.concatenate(drifts)).mean()) / 2

    def micro_batches(self, batch: Batch, step: int) -> list[MicroBatch]:
        """Splits this rank's share of a minibatch into micro-batches.

        Completions that would give no gradient are left out.
        """
        active = [
            sample for sample in batch if np.any(sample.advantage) or self._needs_every_sample
        ]
        micro_batches = []
        for samples in microbatches(self.world.share(active), self.micro_batch_tokens):
            sampled = [x for s in samples for turn in s.completion.turns for x in turn.logprobs]
            inputs = LossInputs(sampler=mx.array(sampled, mx.float32) if sampled else None)
            pack = Pack(turns_by_group(samples))
            micro_batches.append(MicroBatch(samples, pack, inputs, key_of(self.seed, step)))
        return micro_batches

    def gradients(self, micro_batches: Sequence[MicroBatch], sums: Sums) -> FlatTensors:
        """Returns a minibatch's unclipped gradient over all ranks. Adds its metrics to `sums`."""
        layout = self.optimiser.state.weights.layout
        total = layout.zeros()
        scales = list(_LOSS_SCALES) if uses_float16(self.policy.model) else []
        for micro in micro_batches:
            if scales:
                gradients, statistics = self._backward_with_loss_scaling(micro, scales)
            else:
                gradients, statistics = self._backward(micro, scale=None)
            total = list(map(mx.add, total, gradients))
            del gradients  # so that each is freed as it is added
            mx.eval(total, statistics)
            self._require_finite(statistics.pop("logprobs"))
            for name, value in statistics.items():
                sums[name] += float(value)
            sums["tokens"] += len(micro.pack.order)
            sums["positions"] += len(micro.pack.ids)
        summed = self.world.sum({str(number): buffer for number, buffer in enumerate(total)})
        return FlatTensors(layout, summed.values())

    def _backward_with_loss_scaling(
        self, micro: MicroBatch, scales: list[float]
    ) -> tuple[list[mx.array], Tensors]:
        """Uses the first of `scales` that does not overflow, and removes those that do."""
        while True:
            gradients, statistics = self._backward(micro, scales[0])
            is_finite = mx.stack([mx.isfinite(g).all() for g in gradients]).all()
            mx.eval(is_finite, statistics)
            # No scale helps if the forward pass or the loss itself is not finite.
            if is_finite or len(scales) == 1 or not mx.isfinite(statistics["loss"]):
                return gradients, statistics
            del gradients, scales[0]

    def _backward(self, micro: MicroBatch, scale: float | None) -> tuple[list[mx.array], Tensors]:
        """Returns a micro-batch's flat gradient and statistics, which may be unevaluated.

        With a `scale`, the loss is multiplied so that its largest derivative with respect to a
        log-prob equals `scale`, and the gradient is divided by the same factor in float32. The
        backward pass then sees the same magnitudes whatever the batch size and the advantages.
        """

        def loss_of(logprobs: mx.array) -> tuple[mx.array, Tensors]:
            return policy_loss(logprobs, micro.inputs, micro.samples, self.algorithm)

        def objective(weights: Tensors) -> tuple[mx.array, mx.array | None, Tensors]:
            self.policy.set_weights(weights)
            logprobs, entropies = self._forward(micro, differentiable=True)
            loss, statistics = loss_of(logprobs)
            statistics |= {"loss": loss, "entropy": entropies.sum(), "logprobs": logprobs}
            if scale is None:
                return loss, None, statistics
            slopes = mx.grad(lambda x: loss_of(x)[0])(mx.stop_gradient(logprobs))
            largest = mx.maximum(mx.abs(slopes).max(), _SMALLEST_SLOPE)
            scaled = mx.stop_gradient(slopes / largest * scale)
            return (scaled * logprobs).sum(), largest / scale, statistics

        weights = self.policy.weights
        (_, factor, statistics), gradients = cpu.value_and_grad(objective, weights)
        self.policy.set_weights(weights)  # tracing has left its own arrays in the model
        flat = self.optimiser.state.weights.layout.flatten(gradients)
        return flat if factor is None else [g.astype(mx.float32) * factor for g in flat], statistics

    def _logprobs(self, micro: MicroBatch) -> mx.array:
        logprobs, _ = self._forward(micro, differentiable=False)
        mx.eval(logprobs)
        self._require_finite(logprobs)
        return logprobs

    def _require_finite(self, logprobs: mx.array) -> None:
        if not np.isfinite(np.asarray(logprobs)).all():
            raise not_finite(self.policy.model, "The model's log-probs in the update")

    def _forward(self, micro: MicroBatch, differentiable: bool) -> tuple[mx.array, mx.array]:
        # An episode is never split, so one whose turns share no context can exceed the planned
        # size. Gradient checkpointing then keeps it within memory.
        recompute = self.recompute or len(micro.pack.ids) > self.micro_batch_tokens
        return self.policy.logprobs(
            micro.pack,
            self.temperature,
            micro.seed,
            differentiable=differentiable,
            recompute=differentiable and recompute,
            logit_rows=self.logit_rows,
        )
