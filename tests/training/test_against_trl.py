"""Compares whole steps of a tiny Qwen3 with TRL and PEFT, on the same weights and completions."""

import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pmetal.config.sections import ModelSettings, WeightSettings
from pmetal.distributed.world import World
from pmetal.models.loading import load_policy
from pmetal.objective.advantages import advantages
from pmetal.objective.batch import minibatches
from pmetal.objective.presets import PRESETS
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.update import Updater
from tests import tiny
from tests.objective.steps import group, in_groups
from tests.oracles import trl_cases as cases

TOLERANCE = 1e-4


class RecordingOptimiser(Optimiser):
    def __init__(self, weights):
        settings = {key: cases.TRAINING[key] for key in ("learning_rate", "max_grad_norm")}
        super().__init__(OptimiserState.fresh(weights), WeightSettings(**settings), total_steps=1)
        self.gradients = []

    def apply(self, gradients, step):
        self.gradients.append(gradients)
        return super().apply(gradients, step)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl") / "qwen3"
    shutil.copytree(tiny.checkpoint("qwen3", **cases.QWEN3), folder)
    file = folder / "model.safetensors"
    save_file({name: cases.weight(name, w.shape) for name, w in load_file(file).items()}, file)
    return folder


def in_pefts_layout(tensors):
    return np.concatenate([np.array(tensors[name]).T.flatten() for name in sorted(tensors)])


def errors(folder, preset, normaliser_factor=1, **plan):
    """Returns the relative error of each update's unclipped gradient, and of the weight change."""
    policy = load_policy(folder, ModelSettings(model=str(folder), dtype="float32"))
    policy.add_lora(cases.LORA_R, cases.LORA_ALPHA, None, seed=0)
    start = {
        name: mx.array(cases.weight(name[:-1] + name[-1].upper(), weight.shape[::-1]).T)
        for name, weight in policy.weights.items()
    }
    policy.set_weights(start)

    variant = cases.UPDATES[preset]
    algorithm = replace(PRESETS[preset], beta=variant.beta, updates_per_step=variant.updates)
    sampled = zip(in_groups(cases.COMPLETIONS, cases.GROUP_SIZE), cases.PROMPTS, strict=True)
    groups = [group(rows, prompt, logprobs=[()] * len(rows)) for rows, prompt in sampled]
    scored = [advantages(totals) for totals in in_groups(cases.UPDATE_REWARDS, cases.GROUP_SIZE)]
    batches = [
        tuple(replace(sample, weight=sample.weight / normaliser_factor) for sample in batch)
        for batch in minibatches(groups, scored, algorithm, cases.MAX_TOKENS)
    ]
    optimiser = RecordingOptimiser(start)
    updater = Updater(policy, optimiser, algorithm, World(), cases.TRAINING["temperature"], **plan)
    assert updater.step(batches, 1)["grad_norm"] > cases.TRAINING["max_grad_norm"]

    def error(ours, theirs):
        return np.linalg.norm(in_pefts_layout(ours) - theirs) / np.linalg.norm(theirs)

    change = {name: weight - start[name] for name, weight in policy.weights.items()}
    with np.load(cases.UPDATE_FIXTURE) as recorded:
        pairs = zip(optimiser.gradients, recorded[f"{preset}/gradients"], strict=True)
        return [error(*pair) for pair in pairs], error(change, recorded[f"{preset}/change"])


@pytest.mark.parametrize(
    "plan",
    [{}, {"micro_batch_tokens": 16, "recompute": True}],
    ids=["one pass", "small and recomputed"],
)
@pytest.mark.parametrize("preset", cases.UPDATES)
def test_unclipped_gradients_and_new_weights_are_trls(folder, preset, plan):
    gradients, change = errors(folder, preset, **plan)
    assert max(gradients) < TOLERANCE
    assert change < TOLERANCE


def test_a_doubled_normaliser_shows_in_the_gradients_and_not_in_the_weights(folder):
    gradients, change = errors(folder, "grpo", normaliser_factor=2)
    assert gradients == pytest.approx([0.5], abs=TOLERANCE)
    assert change < TOLERANCE  # clipping and Adam both cancel the scale
