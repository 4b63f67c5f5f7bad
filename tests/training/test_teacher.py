import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from pmetal.errors import InputError
from pmetal.objective.batch import Sample
from pmetal.objective.loss import LossInputs, policy_loss
from pmetal.objective.presets import PRESETS, Algorithm
from pmetal.records import Completion, Turn
from tests import tiny
from tests.training import runs
from tests.training.test_rollout_buffer import values


def prompts_only(folder):
    folder.mkdir(exist_ok=True)
    rows = (json.dumps({"prompt": f"q{n}"}) + "\n" for n in range(6))
    (folder / "rows.jsonl").write_text("".join(rows))


@pytest.mark.parametrize("preset", PRESETS)
def test_each_token_gets_the_rewards_advantage_and_its_own_from_the_teacher(preset):
    policy, teacher = mx.array([-1.0, -2.0, -3.0]), mx.array([-0.5, -4.0, -3.0])
    sample = Sample(None, Completion((Turn((), (1, 2, 3), ()),), ""), 0.25, weight=0.1)
    algorithm = Algorithm(**vars(PRESETS[preset]) | {"teacher_weight": 2.0})

    def loss(logprobs):
        return policy_loss(logprobs, LossInputs(teacher=teacher), [sample], algorithm)

    (_, sums), gradient = mx.value_and_grad(loss)(policy)
    np.testing.assert_allclose(gradient, -0.1 * np.array([1.25, -3.75, 0.25]), rtol=1e-6)
    assert sums["teacher/kl"] == 1.5


def test_a_run_alone_teaches_prompts_with_no_gold_even_under_dapo(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "aaaa"} for n in range(6)]
    runs.start(tmp_path / "teacher", "train", dataset=rows, max_steps=20, learning_rate=3e-2)
    prompts_only(tmp_path)
    given = {"teacher": str(tmp_path / "teacher/run"), "reward": None, "learning_rate": 2e-2}
    summary = runs.start(tmp_path, **given, max_steps=22, num_generations=8)
    kl = values(tmp_path, "teacher/kl")
    assert summary["ok"] and np.mean(kl[-3:]) < 0.6 * np.mean(kl[:3])
    assert summary["memory_plan"]["teacher_gb"] >= summary["memory_plan"]["weights_gb"]

    runs.start(tmp_path, **given, max_steps=1, dapo=True, overwrite=True)
    assert len(runs.lines(tmp_path, name="completions.jsonl")) == 12
    assert values(tmp_path, "grad_norm")[0] > 0


def test_the_policy_itself_teaches_nothing_and_another_model_teaches_tied_groups(
    tmp_path, monkeypatch
):
    async def zeros(group, step):
        return [0] * len(group.completions)

    runs.use_reward(monkeypatch, zeros)
    for seed in (0, 1):
        runs.start(tmp_path, teacher=str(runs.model(seed)), max_steps=1, overwrite=True)
        assert (values(tmp_path, "grad_norm")[0] > 1e-3) == bool(seed)


def test_another_vocabulary_is_refused_before_any_weights_load(tmp_path):
    other = tmp_path / "other"
    shutil.copytree(tiny.checkpoint(), other)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="another vocabulary"):
        runs.start(tmp_path, teacher=str(other), dry_run=True)
