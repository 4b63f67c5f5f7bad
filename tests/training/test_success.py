"""A run that could not have learned anything exits 1, and one that lacked variance exits 0."""

import sys

import mlx.core as mx
import pytest

from pmetal.errors import RunError
from pmetal.rewards.reward import Verdict
from tests.training import runs


def giving(*values):
    async def score(group, step):
        return [values[n % len(values)] for n in range(len(group.completions))]

    return score


@pytest.mark.parametrize("verdict", [Verdict(failure="on purpose"), Verdict()])
@pytest.mark.parametrize("given", [{}, {"overlong_fraction": 0.5}], ids=["alone", "penalised"])
def test_rewards_that_scored_nothing_fail_the_run(tmp_path, monkeypatch, verdict, given):
    runs.use_reward(monkeypatch, giving(verdict))
    with pytest.raises(RunError, match="scored no completion in 2 steps"):
        runs.start(tmp_path, max_steps=2, **given)
    assert runs.summary(tmp_path)["ok"] is False
    with pytest.raises(RunError, match="scored no completion"):  # with no step left to take
        runs.resume(tmp_path)
    runs.use_reward(monkeypatch, giving(0, 1))
    assert runs.resume(tmp_path, max_steps=3)["ok"]
    runs.use_reward(monkeypatch, giving(verdict))
    with pytest.raises(RunError, match="scored no completion in 1 steps"):
        runs.resume(tmp_path, max_steps=4)


def test_a_long_run_does_not_wait_for_its_end_to_fail(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, giving(Verdict()))
    with pytest.raises(RunError, match="in 20 steps"):
        runs.start(tmp_path, max_steps=1000, max_completion_length=1, prompts_per_step=1)


def test_a_run_with_no_finite_update_fails_though_some_steps_had_no_gradient(tmp_path, monkeypatch):
    async def huge_then_equal(group, step):
        return await giving(1e38 if step == 1 else 1.0, 1.0)(group, step)

    runs.use_reward(monkeypatch, huge_then_equal)
    with pytest.raises(RunError, match=r"No update was made.*--no-scale-rewards"):
        runs.start(tmp_path, max_steps=2, scale_rewards=False)


def test_a_reward_beyond_float32_fails_the_run_at_once(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, giving(1, -sys.float_info.max))
    with pytest.raises(RunError, match=r"rows.jsonl line \d got a reward of -1.8e\+308"):
        runs.start(tmp_path, max_steps=1)


def test_a_run_with_no_reward_variance_succeeds_with_a_warning(tmp_path, monkeypatch, caplog):
    runs.use_reward(monkeypatch, giving(0))
    assert runs.start(tmp_path, max_steps=3)["ok"]
    assert "same reward" in caplog.text


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_weights_that_overflow_are_never_saved(tmp_path, monkeypatch, dtype):
    runs.use_reward(monkeypatch, giving(0, 1))
    runs.start(tmp_path, max_steps=1, dtype=dtype)
    sound = runs.result(tmp_path)
    with pytest.raises(RunError, match=r"not finite.*--learning-rate.*Step 1 is saved"):
        runs.resume(tmp_path, max_steps=2, learning_rate=1e3 if dtype == "float16" else 1e30)
    assert runs.result(tmp_path) == sound
    assert all(
        mx.isfinite(x).all() for x in mx.load(str(tmp_path / "run/adapters.safetensors")).values()
    )
