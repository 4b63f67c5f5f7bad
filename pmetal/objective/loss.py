"""The policy-gradient loss, which all the algorithms share.

It takes only the completions' tokens, concatenated without padding, so it needs no mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pmetal.objective.batch import Sample
from pmetal.objective.presets import Algorithm

IMPORTANCE_CAP = 3.0  # truncates the importance weight that corrects for the sampler's log-probs


@dataclass(frozen=True)
class LossInputs:
    """The log-probs that the policy's are compared with, each [tokens]."""

    old: mx.array | None = None  # the policy's at the step's start; None in the first update
    reference: mx.array | None = None  # the reference model's; None at beta 0
    sampler: mx.array | None = None  # the engine's, from sampling; None in supervised training
    teacher: mx.array | None = None  # the model's that is being distilled, if there is one


def policy_loss(
    logprobs: mx.array, inputs: LossInputs, samples: Sequence[Sample], algorithm: Algorithm
) -> tuple[mx.array, dict[str, mx.array]]:
    """Returns these samples' part of the minibatch's loss, and metrics summed over their tokens."""
    lengths = [sample.completion.length for sample in samples]
    owner = mx.array(np.repeat(np.arange(len(samples), dtype=np.int32), lengths))
    by_token = [np.broadcast_to(s.advantage, s.completion.length) for s in samples]
    with np.errstate(over="ignore"):  # the optimiser skips the update of an infinite advantage
        advantage = mx.array(np.concatenate(by_token, dtype=np.float32))
    weight = mx.array([sample.weight for sample in samples], mx.float32)[owner]

    old = mx.stop_gradient(logprobs) if inputs.old is None else inputs.old
    log_ratio = logprobs - old
    sums = {}
    if inputs.teacher is not None:  # on-policy distillation: the gradient of the reverse KL
        advantage += algorithm.teacher_weight * (inputs.teacher - old)
        sums["teacher/kl"] = (old - inputs.teacher).sum()
    if algorithm.ratio_level == "sequence":
        summed = mx.zeros(len(samples)).at[owner].add(log_ratio)
        ratio = mx.exp(summed / mx.array(lengths))[owner]
        if inputs.teacher is not None:  # GSPO-token, so that each token gets its own advantage
            ratio = mx.stop_gradient(ratio) * mx.exp(logprobs - mx.stop_gradient(logprobs))
    else:
        ratio = mx.exp(log_ratio)

    low, high = algorithm.ratio_bounds
    clipped = (ratio > high) & (advantage > 0)
    if algorithm.surrogate == "cispo":
        losses = -mx.stop_gradient(mx.minimum(ratio, high)) * advantage * logprobs
    else:  # -min(r A, clip(r) A)
        clipped |= (ratio < low) & (advantage < 0)
        bounded = mx.stop_gradient(mx.clip(ratio, low, high))
        losses = -mx.where(clipped, bounded, ratio) * advantage
    sums["clip_ratio/region_mean"] = clipped.sum()

    if inputs.sampler is not None:
        gap = old - inputs.sampler
        losses *= mx.minimum(mx.exp(gap), IMPORTANCE_CAP)
        sums["sampling/logp_diff_mean"] = mx.abs(gap).sum()
    if inputs.reference is not None:
        drift = inputs.reference - logprobs
        kl = (mx.expm1(drift) - drift) * mx.exp(log_ratio)  # the k3 estimator, times the ratio
        losses += algorithm.beta * kl
        sums["kl"] = kl.sum()
    return (losses * weight).sum(), sums
