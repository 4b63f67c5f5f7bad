"""Trains a real model for one step with the Metal kernels, and again with their fallbacks."""

import json

import mlx.core as mx
import pytest

import pmetal
from pmetal.engine.engine import Engine
from pmetal.ops import dispatch, registry
from pmetal.training.optimiser import Optimiser
from tests.emulator import as_gpu
from tests.naive import relative_error


def rank_in_group(completions, **columns):
    """Gives the group reward variance, which a few tokens of a maths answer would not have."""
    return [float(rank) for rank in range(len(completions))]


def train_one_step(rows, dtype, output):
    """Returns the run's summary, its sampled sequences and its unclipped gradient."""
    seqs, gradients = [], []
    submit, apply = Engine.submit, Optimiser.apply

    def recording_submit(engine, request):
        seqs.append(submit(engine, request))
        return seqs[-1]

    def recording_apply(optimiser, gradient, step):
        gradients.append(gradient)
        return apply(optimiser, gradient, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "submit", recording_submit)
        patch.setattr(Optimiser, "apply", recording_apply)
        patch.setattr(mx, "set_memory_limit", lambda limit: 0)  # it would outlast the run
        summary = pmetal.grpo(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            dataset=rows,
            reward=rank_in_group,
            system_prompt="Solve.",
            dtype=dtype,
            max_steps=1,
            prompts_per_step=1,
            num_generations=2,
            max_completion_length=4,
            output=output,
        )
    (gradient,) = gradients
    return summary, seqs, gradient


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "logprob_tolerance", "gradient_tolerance"),
    [("float32", 1e-3, 1e-3), ("bfloat16", 0.3, 0.2)],
)
def test_a_step_on_gsm8k_with_the_kernels_agrees_with_the_fallbacks(
    dtype, logprob_tolerance, gradient_tolerance, public_data, tmp_path
):
    lines = (public_data / "gsm8k" / "train.jsonl").read_text("utf-8").splitlines()
    # The shortest questions, because a CPU multiplies bfloat16 matrices very slowly.
    rows = sorted(map(json.loads, lines), key=lambda row: len(row["question"]))[:2]

    with as_gpu() as launches:
        summary, seqs, gradient = train_one_step(rows, dtype, tmp_path / "kernels")
    assert summary["ok"] and summary["kernels"] == dict.fromkeys(registry.KERNELS, "metal")
    assert all(launches[kernel] for kernel in ("logprob", "sample", "attention", "lora"))

    with as_gpu() as launches, pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "choose", lambda kernel, variant: kernel.fallback)
        _, expected_seqs, expected = train_one_step(rows, dtype, tmp_path / "fallbacks")
    assert not launches

    assert len({tuple(seq.ids) for seq in seqs}) == 2
    for seq, expected_seq in zip(seqs, expected_seqs, strict=True):
        assert seq.ids == expected_seq.ids
        assert seq.logprobs == pytest.approx(expected_seq.logprobs, abs=logprob_tolerance)
    assert max(mx.abs(part).max().item() for part in gradient.values()) > 1e-4
    assert relative_error(gradient, expected) < gradient_tolerance
