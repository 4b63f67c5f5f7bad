"""Faults that show only once sampler, scorer and update work together."""

import gc
import threading

import mlx.core as mx
import pytest

from pmetal.commands import engine
from pmetal.engine.model_runner import ModelRunner
from pmetal.training.recorder import Recorder
from tests.training import runs


@pytest.fixture(autouse=True)
def the_first_sample_wins(monkeypatch):
    runs.use_reward(monkeypatch, runs.first)


def completions(folder):
    return [line["completion"] for line in runs.lines(folder, name="completions.jsonl")]


def test_samples_differ_and_steps_differ_and_a_seed_repeats(tmp_path):
    def sampled(name, seed):
        given = {"max_steps": 2, "prompts_per_step": 1, "max_completion_length": 5}
        rows = runs.write_rows(tmp_path / "one.jsonl", 1)
        runs.start(tmp_path / name, dataset=rows, seed=seed, learning_rate=1e-30, **given)
        return completions(tmp_path / name)

    first = sampled("first", 1)
    assert len(set(first)) == len(first) == 8
    assert sampled("again", 1) == first
    assert set(sampled("other", 2)).isdisjoint(first)


def test_the_trainer_sees_the_sampled_ids_at_the_sampling_temperature(tmp_path):
    runs.start(tmp_path, max_steps=2, temperature=0.6, top_k=200, top_p=0.95)
    assert "\ufffd" in "".join(completions(tmp_path))  # which would encode to other ids
    assert max(line["sampling/logp_diff_mean"] for line in runs.lines(tmp_path, "step")) < 1e-4


def test_memory_is_flat_from_step_to_step_and_the_buffer_cache_is_capped(tmp_path, monkeypatch):
    held, record = [], Recorder.record

    def watched(recorder, *given):
        record(recorder, *given)
        if recorder.step in (3, 10):
            gc.collect()
            mx.synchronize()
            held.append(mx.get_active_memory())

    monkeypatch.setattr(Recorder, "record", watched)
    given = {"prompts_per_step": 1, "num_generations": 2, "max_completion_length": 2}
    before = mx.set_cache_limit(2**40)
    try:
        summary = runs.start(tmp_path, max_steps=10, async_rewards=True, beta=0.1, **given)
    finally:
        cap = mx.set_cache_limit(before)
    assert held[1] <= held[0]
    assert cap < summary["memory_plan"]["budget_gb"] * 1e9 / 4


def test_no_other_thread_runs_code_that_uses_mlx(tmp_path):
    calls = set()

    def note(frame, *_):
        calls.add((frame.f_globals.get("__name__", ""), "mx" in frame.f_code.co_names))

    threading.setprofile(note)
    try:
        runs.start(tmp_path, max_steps=2, async_rewards=True, reasoning_rewards=True)
    finally:
        threading.setprofile(None)
    assert ("pmetal.rewards.scorer", False) in calls
    assert not [name for name, has_mlx in calls if has_mlx or name.startswith("mlx")]


def test_a_long_prompt_is_read_in_passes_too_short_for_the_gpus_watchdog(tmp_path, monkeypatch):
    sizes, prefill = [], ModelRunner.prefill

    def watched(runner, chunks):
        sizes.append(sum(count for _, count in chunks))
        prefill(runner, chunks)

    monkeypatch.setattr(ModelRunner, "prefill", watched)
    (rows := tmp_path / "long.jsonl").write_text('{"problem": "%s"}\n' % ("x" * 600))
    runs.start(tmp_path, dataset=str(rows), max_steps=1, prompts_per_step=1)
    assert sum(sizes) >= 600 and max(sizes) <= 512


def test_speculative_draft_tokens_reaches_the_engine(tmp_path, monkeypatch):
    limits, speculation = [], engine.Speculation
    monkeypatch.setattr(
        engine,
        "Speculation",
        lambda drafter, most: limits.append(most) or speculation(drafter, most),
    )
    runs.start(tmp_path, max_steps=1, speculative=True, speculative_draft_tokens=7)
    assert limits == [7]
