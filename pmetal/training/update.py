"""Batches in, new weights and their metrics out."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from pmetal.distributed.world import World
from pmetal.models.head import LOGIT_ROWS
from pmetal.models.pack import Pack
from pmetal.models.policy import Policy
from pmetal.models.tensors import Tensors
from pmetal.objective.batch import Batch, Sample
from pmetal.objective.loss import LossInputs, policy_loss
from pmetal.objective.presets import Algorithm
from pmetal.ops.noise import key_of
from pmetal.records import Metrics, mean
from pmetal.training.microbatch import microbatches, turns_by_group
from pmetal.training.optimiser import Optimiser

Sums = defaultdict[str, float]
_TOKEN_MEANS = ("kl", "entropy", "clip_ratio/region_mean", "sampling/logp_diff_mean")


@dataclass
class MicroBatch:
    """One micro-batch."""

    samples: list[Sample]
    pack: Pack
    inputs: LossInputs
    seed: int  # of dropout: one for the whole step, so that old and new log-probs share masks


@dataclass(frozen=True)
class Updater:
    policy: Policy
    optimiser: Optimiser
    algorithm: Algorithm
    world: World
    temperature: float = 1.0
    micro_batch_tokens: int = 2**30
    recompute: bool = False
    seed: int = 0
    logit_rows: int = LOGIT_ROWS

    def step(self, batches: Sequence[Batch], step: int) -> Metrics:
        began = time.perf_counter()
        updates = [self.micro_batches(batch, step) for batch in batches]
        sums: Sums = defaultdict(float)
        norms = []
        with self.policy.training():
            if self.algorithm.beta:
                with self.policy.as_reference():
                    for micro in (micro for micro_batches in updates for micro in micro_batches):
                        micro.inputs = replace(micro.inputs, reference=self._logprobs(micro))
            referenced = time.perf_counter()
            # The first update's ratio is 1, and needs no old log-probs.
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
            "update/skipped": norms.count(None),
            "update/positions": int(totals["positions"]),
            "time/reference_s": referenced - began if self.algorithm.beta else 0.0,
            "time/update_s": time.perf_counter() - referenced,
        }

    def micro_batches(self, batch: Batch, step: int) -> list[MicroBatch]:
        """This rank's share. Without KL, a completion with no advantage has no gradient."""
        active = [sample for sample in batch if np.any(sample.advantage) or self.algorithm.beta]
        micro_batches = []
        for samples in microbatches(self.world.share(active), self.micro_batch_tokens):
            sampled = [x for s in samples for turn in s.completion.turns for x in turn.logprobs]
            inputs = LossInputs(sampler=mx.array(sampled, mx.float32) if sampled else None)
            pack = Pack(turns_by_group(samples))
            micro_batches.append(MicroBatch(samples, pack, inputs, key_of(self.seed, step)))
        return micro_batches

    def gradients(self, micro_batches: Sequence[MicroBatch], sums: Sums) -> Tensors:
        """Of one minibatch's loss, over all ranks, unclipped. Adds its statistics to `sums`."""
        weights = self.policy.weights
        total = {name: mx.zeros(weight.shape) for name, weight in weights.items()}
        for micro in micro_batches:
            (_, statistics), gradients = mx.value_and_grad(self._loss)(weights, micro)
            total = {name: total[name] + gradients[name] for name in total}
            del gradients  # so that each is freed as it is added
            mx.eval(total, statistics)
            for name, value in statistics.items():
                sums[name] += float(value)
            sums["tokens"] += len(micro.pack.order)
            sums["positions"] += len(micro.pack.ids)
        self.policy.set_weights(weights)  # tracing has left its own arrays in the model
        return self.world.sum(total)

    def _loss(self, weights: Tensors, micro: MicroBatch) -> tuple[mx.array, dict[str, mx.array]]:
        self.policy.set_weights(weights)
        logprobs, entropies = self._forward(micro, differentiable=True)
        loss, statistics = policy_loss(logprobs, micro.inputs, micro.samples, self.algorithm)
        return loss, {**statistics, "loss": loss, "entropy": entropies.sum()}

    def _logprobs(self, micro: MicroBatch) -> mx.array:
        logprobs, _ = self._forward(micro, differentiable=False)
        mx.eval(logprobs)
        return logprobs

    def _forward(self, micro: MicroBatch, differentiable: bool) -> tuple[mx.array, mx.array]:
        # An episode is never divided, and one with a context for each turn can outgrow the plan.
        recompute = self.recompute or len(micro.pack.ids) > self.micro_batch_tokens
        return self.policy.logprobs(
            micro.pack,
            self.temperature,
            micro.seed,
            differentiable=differentiable,
            recompute=differentiable and recompute,
            logit_rows=self.logit_rows,
        )
