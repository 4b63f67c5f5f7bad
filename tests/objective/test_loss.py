from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pmetal.objective.batch import minibatches
from pmetal.objective.loss import LossInputs, policy_loss
from pmetal.objective.presets import PRESETS, Algorithm
from pmetal.records import Completion, Group, Problem, Prompt, Turn
from tests.objective.steps import of_lengths


def batch_of(algorithm, lengths, advantages):
    one_update = replace(algorithm, updates_per_step=1)
    return minibatches([of_lengths(*lengths)], [advantages], one_update, max(lengths))[0]


def differentiate(logprobs, batch, algorithm, **inputs):
    given = LossInputs(**{name: mx.array(values) for name, values in inputs.items()})
    (loss, sums), gradient = mx.value_and_grad(policy_loss)(
        mx.array(logprobs), given, batch, algorithm
    )
    return loss.item(), np.array(gradient), {name: value.item() for name, value in sums.items()}


@pytest.mark.parametrize("preset", PRESETS)
def test_descent_raises_the_advantaged_completion_and_lowers_the_other(preset):
    batch = batch_of(PRESETS[preset], [2, 3], [1, -1])
    _, gradient, sums = differentiate([-1.0] * 5, batch, PRESETS[preset])
    assert np.sign(-gradient).tolist() == [1, 1, -1, -1, -1]
    assert sums["clip_ratio/region_mean"] == 0


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("preset", PRESETS)
def test_uneven_lengths_give_one_gradient_at_any_micro_batch_size(preset, size):
    algorithm, lengths = replace(PRESETS[preset], beta=0.1), [1, 7, 2, 4, 3]
    batch = batch_of(algorithm, lengths, [1, -0.5, 0.2, -1, 0.3])
    tables = -2 + np.random.default_rng(0).normal(0, 0.3, (4, sum(lengths))).astype(np.float32)
    edges = np.cumsum([0, *lengths])

    def part(first, end):
        policy, old, reference, sampler = tables[:, edges[first] : edges[end]]
        samples = batch[first:end]
        return differentiate(
            policy, samples, algorithm, old=old, reference=reference, sampler=sampler
        )

    loss, gradient, _ = part(0, 5)
    parts = [part(first, min(first + size, 5)) for first in range(0, 5, size)]
    assert sum(each[0] for each in parts) == pytest.approx(loss, abs=1e-6)
    np.testing.assert_allclose(np.concatenate([each[1] for each in parts]), gradient, rtol=1e-6)


@pytest.mark.parametrize(
    ("preset", "ratio", "advantage", "slope"),
    [
        ("grpo", 1.25, 1, 0),
        ("dapo", 1.25, 1, 1.25),
        ("dapo", 1.3, 1, 0),
        ("dapo", 0.75, -1, 0),
        ("dapo", 0.75, 1, 0.75),  # a move the wrong way is never clipped
        ("dapo", 2.0, -1, -2.0),
        ("cispo", 4.5, 1, 4.5),
        ("cispo", 9.0, 1, 5.0),
        ("cispo", 0.1, -1, -0.1),
    ],
)
def test_where_each_preset_clips(preset, ratio, advantage, slope):
    batch = batch_of(PRESETS[preset], [1], [advantage])
    _, gradient, _ = differentiate([-3 + float(np.log(ratio))], batch, PRESETS[preset], old=[-3.0])
    assert -gradient[0] == pytest.approx(slope, rel=1e-5)


def test_gspo_clips_the_sequence_where_grpo_clips_each_token():
    def moved(preset):
        batch = batch_of(PRESETS[preset], [2], [1])
        return (
            differentiate([-1.5, -2.5], batch, PRESETS[preset], old=[-2.0, -2.0])[1] != 0
        ).tolist()

    assert moved("grpo") == [False, True]
    assert moved("gspo") == [True, True]


def test_kl_is_zero_at_the_reference_and_pulls_towards_it():
    algorithm = Algorithm(beta=0.1)
    batch = batch_of(algorithm, [2], [0])
    loss, gradient, sums = differentiate([-2.0, -2.0], batch, algorithm, reference=[-2.0, -2.0])
    assert (loss, sums["kl"], gradient.tolist()) == (0, 0, [0, 0])
    _, gradient, sums = differentiate([-2.0, -2.0], batch, algorithm, reference=[-1.0, -3.0])
    assert sums["kl"] > 0
    assert np.sign(-gradient).tolist() == [1, -1]


def test_the_samplers_importance_weight_is_capped_at_three():
    batch = batch_of(Algorithm(), [3], [3])
    sampler = [-2 - float(np.log(weight)) for weight in (0.5, 2)] + [-200.0]
    _, gradient, _ = differentiate([-2.0] * 3, batch, Algorithm(), sampler=sampler)
    np.testing.assert_allclose(-gradient, [0.5, 2, 3], rtol=1e-5)


def test_an_advantage_for_each_token_weighs_each_tokens_gradient():
    completion = Completion((Turn((0,), (1, 2, 3), ()),), "")
    group = Group(Problem(""), Prompt((0,), ""), (completion, completion))
    [batch] = minibatches([group], [[(3.0, 0.0, -6.0), 1.5]], PRESETS["grpo"], 8)
    gradient = mx.grad(lambda x: policy_loss(x, LossInputs(), batch, PRESETS["grpo"])[0])(
        mx.zeros(6)
    )
    assert gradient.tolist() == pytest.approx([-0.5, 0, 1, -0.25, -0.25, -0.25])
