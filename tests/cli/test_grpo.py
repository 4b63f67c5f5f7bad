import json
import os
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from click.testing import CliRunner

from pmetal.cli.main import main
from pmetal.commands import start
from tests.training import runs

STEP_KEYS = """
event timestamp step epoch num_tokens learning_rate loss grad_norm kl entropy clip_ratio/region_mean
reward reward_std rewards/accuracy/mean rewards/accuracy/std rewards/accuracy/failures
frac_reward_zero_std completions/mean_length completions/max_length completions/clipped_ratio
rollout/tokens_per_s rollout/forward_passes rollout/kv_bytes speculative/acceptance_rate
sampling/logp_diff_mean policy_age rollout/stale_tokens
time/rollout_s time/reward_s time/reward_wait_s time/reference_s
time/update_s time/step_s memory/peak_gb
"""


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pmetal(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def logits(model):
    return model(mx.array([[3, 1, 4, 1, 5]]))


def test_json_is_one_object_whatever_a_reward_prints(tmp_path):
    Path("loud.py").write_text(
        "def loud(completions, **columns):\n"
        "    print('scoring')\n"
        "    return [len(text) for text in completions]\n"
    )
    with runs.spawn([*runs.flags(tmp_path, reward="loud.py:loud", max_steps=1), "--json"]) as done:
        out, err = done.communicate()
    assert done.returncode == 0 and "scoring" in err
    assert json.loads(out) == runs.summary(tmp_path)
    promised = "ok method model dataset steps device kernels train_loss reward_mean wall_s"
    assert json.loads(out).keys() >= set(promised.split())


def test_a_steps_line_has_every_promised_key_and_the_run_ends_with_its_held_out_score(tmp_path):
    given = {"reward": "accuracy", "eval_dataset": runs.write_rows("test.jsonl", 2, first=9)}
    done = pmetal(*runs.flags(tmp_path, max_steps=1, beta=0.1, **given), "--log-metrics")
    assert str(tmp_path / "run" / "metrics.jsonl") in done.stderr
    assert done.stdout.endswith("Held-out accuracy: 0.00 before training, 0.00 after step 1\n")
    (line,) = runs.lines(tmp_path, "step")
    assert line.keys() >= set(STEP_KEYS.split())


def test_epochs_set_the_steps_unless_max_steps_does(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch)
    for max_steps, expected in ((None, 7), (2, 2)):
        flags = runs.flags(tmp_path, epochs=3, max_steps=max_steps, dry_run=True)
        assert json.loads(pmetal(*flags, "--json").stdout)["steps"] == expected


def test_a_dry_run_and_an_early_timeout_exit_0_and_write_nothing(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch)
    preview = pmetal(*runs.flags(tmp_path, output=None, dry_run=True))
    assert preview.exit_code == 0
    assert "0+0" in preview.stdout and "output/grpo" in preview.stdout
    for dry_run in (None, True):
        late = pmetal(*runs.flags(tmp_path, output=None, timeout=1e-9, dry_run=dry_run))
        assert (late.exit_code, late.stdout) == (0, "No step was taken.\n")
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset": "absent.jsonl"}, "absent.jsonl"),
        ({"dataset": "bad.jsonl"}, "line 2"),
        ({"model": "./absent"}, "absent"),
        ({"num_generations": 1}, "--num-generations must be 2 or more"),
        ({"reward": "absent.py:f"}, "there is no file absent.py"),
        ({"adapter": "."}, "has no adapter_config.json"),
        ({"lora_targets": "absent"}, "the model has no 'absent'"),
        ({"log_metrics": "bad.jsonl"}, "holds something else"),
        ({"max_memory": 0.001}, "--max-memory"),
        pytest.param(
            {"require_fused_logp": True},
            "needs an Apple GPU",
            marks=pytest.mark.skipif(mx.default_device() != mx.cpu, reason="the kernel is in use"),
        ),
    ],
    ids=str,
)
def test_bad_input_exits_2_with_one_message_and_leaves_no_folder(
    tmp_path, monkeypatch, given, message
):
    runs.use_reward(monkeypatch)
    Path("bad.jsonl").write_text('{"problem": "a", "solution": "1"}\n{"problem": \n')
    done = pmetal(*runs.flags(tmp_path, output=None, **given), "--json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert done.stderr.count("Error: ") == 1 and message in done.stderr.partition("Error: ")[2]
    assert not Path("output").exists()


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_mlx_lm_loads_the_run_and_gives_the_trained_logits(tmp_path, monkeypatch, mode):
    runs.use_reward(monkeypatch)
    policies, make_trainable = [], start.make_trainable
    monkeypatch.setattr(
        start,
        "make_trainable",
        lambda *given: (policies.append(given[0]), make_trainable(*given)),
    )
    done = pmetal(*runs.flags(tmp_path, train_mode=mode, lora_alpha=5, max_steps=2))
    assert done.stdout.startswith("2 steps in")

    base = str(runs.model())
    loaded, _ = mlx_lm.load(base, adapter_path="run") if mode == "lora" else mlx_lm.load("run")
    trained = logits(policies[0].model)
    assert mx.allclose(logits(loaded), trained, atol=1e-5)
    assert not mx.allclose(logits(mlx_lm.load(base)[0]), trained, atol=1e-2)


@pytest.mark.parametrize(("own", "expected"), [(None, "1"), ("0", "0")])
def test_a_run_relaxes_the_gpu_watchdog_unless_the_user_has_chosen(
    tmp_path, monkeypatch, own, expected
):
    monkeypatch.setenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", own or "")
    if own is None:
        monkeypatch.delenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT")
    pmetal(*runs.flags(tmp_path, "train", dry_run=True))
    assert os.environ["AGX_RELAX_CDM_CTXSTORE_TIMEOUT"] == expected
