import math
import sys
from dataclasses import replace

from pmetal.rollout.metrics import group_metrics, user_metric_name
from tests.reporting.synthetic import scored_group
from tests.training import runs

LARGEST = sys.float_info.max


def test_the_largest_rewards_do_not_overflow():
    metrics = group_metrics([scored_group("abc", [LARGEST, LARGEST, -LARGEST])])
    assert (metrics["reward"], metrics["reward_std"]) == (LARGEST / 3, math.inf)


def test_a_users_metric_keeps_its_name_unless_the_log_reserves_it():
    logged = {"step": 100, "custom/step": 2, "reward": 3, "eval/accuracy": 4, "judge/calls": 5}
    metrics = group_metrics([replace(scored_group("ab", [0, 1]), metrics=logged)])
    assert not {"step", "eval/accuracy"} & metrics.keys() and metrics["reward"] == 0.5
    assert {name: metrics[user_metric_name(name)] for name in logged} == logged
    assert metrics["judge/calls"] == 5


def test_every_key_that_a_run_logs_is_reserved(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, runs.first)
    held_out = runs.write_rows(tmp_path / "held_out.jsonl", count=1, first=50)
    runs.start(tmp_path, max_steps=1, dapo=True, eval_dataset=held_out)
    keys = {
        key for event in ("step", "eval") for line in runs.lines(tmp_path, event) for key in line
    }
    assert {"loss", "eval/reward"} < keys
    assert [key for key in keys if user_metric_name(key) == key] == []
