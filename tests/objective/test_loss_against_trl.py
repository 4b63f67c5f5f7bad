import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pmetal.objective.advantages import advantages
from pmetal.objective.batch import minibatches
from pmetal.objective.loss import LossInputs, policy_loss
from pmetal.objective.presets import PRESETS
from tests.objective.steps import group, in_groups
from tests.oracles import trl_cases as cases

RECORDED = json.loads(cases.LOSS_FIXTURE.read_text())


def total(terms):
    pairs = zip(terms, cases.REWARD_WEIGHTS, strict=True)
    weighted = [term * weight for term, weight in pairs if term is not None]
    return sum(weighted) if weighted else None


def our_advantages(algorithm):
    totals = in_groups([total(terms) for terms in cases.REWARDS], cases.GROUP_SIZE)
    return [advantages(of_group, algorithm.scale_rewards) for of_group in totals]


def our_step(preset, variant):
    """Returns each update's loss, each token's gradient, and the number of clipped tokens."""
    algorithm = replace(
        PRESETS[preset],
        beta=variant.beta,
        mask_truncated=variant.mask_truncated,
        updates_per_step=variant.updates,
    )
    groups = [
        group(completions, limit=cases.MAX_TOKENS)
        for completions in in_groups(cases.COMPLETIONS, cases.GROUP_SIZE)
    ]
    completions = [id(completion) for each in groups for completion in each.completions]
    tables = {name: mx.array(rows) for name, rows in cases.logprobs(variant).items()}

    def loss(policy, batch):
        rows = [completions.index(id(sample.completion)) for sample in batch]

        def of(table):
            return mx.concatenate([table[row, : cases.LENGTHS[row]] for row in rows])

        inputs = LossInputs(
            old=of(tables["old"]) if variant.drift else None,
            reference=of(tables["reference"]) if variant.beta else None,
            sampler=of(tables["sampler"]),
        )
        return policy_loss(of(policy), inputs, batch, algorithm)

    losses, gradient, clipped = [], 0, 0
    for batch in minibatches(groups, our_advantages(algorithm), algorithm, cases.MAX_TOKENS):
        (value, sums), part = mx.value_and_grad(loss)(tables["policy"], batch)
        losses.append(value.item())
        gradient += np.array(part)
        clipped += sums["clip_ratio/region_mean"].item()
    rows = zip(gradient, cases.LENGTHS, strict=True)
    return losses, np.concatenate([row[:length] for row, length in rows]), clipped


@pytest.mark.parametrize("preset", PRESETS)
def test_advantages_are_trls(preset):
    ours = [value or 0.0 for of_group in our_advantages(PRESETS[preset]) for value in of_group]
    np.testing.assert_allclose(ours, RECORDED[f"{preset}/on-policy"]["advantages"], rtol=1e-5)


@pytest.mark.parametrize("variant", cases.VARIANTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_losses_and_gradients_are_trls(preset, variant):
    recorded = RECORDED[f"{preset}/{variant}"]
    losses, gradient, _ = our_step(preset, cases.VARIANTS[variant])
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(
        gradient, np.concatenate(recorded["gradients"]), rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize(
    ("preset", "variant"),
    [*((preset, "off-policy") for preset in PRESETS), ("gspo", "barely-off-policy")],
)
def test_the_recorded_cases_reach_the_clip(preset, variant):
    assert 0 < our_step(preset, cases.VARIANTS[variant])[2] < sum(cases.LENGTHS)


def test_the_recorded_cases_reach_the_importance_cap():
    logprobs = cases.logprobs(cases.VARIANTS["sampler-gap"])
    # The last group has no reward variance.
    weights = np.exp(logprobs["old"] - logprobs["sampler"])[:12]
    assert any(row[:n].max() > 3 for row, n in zip(weights, cases.LENGTHS, strict=False))
