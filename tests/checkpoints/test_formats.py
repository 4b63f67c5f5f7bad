"""Runs that earlier releases stored still resume, evaluate and export."""

import json
import shutil
import tomllib
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest

from pmetal.commands.migration import migrate_settings
from pmetal.config.commands import GrpoSettings
from pmetal.models.chat import ASK_FOR_BOX
from pmetal.records import Problem
from tests.cli.commands import invoke, result_of
from tests.fixtures import format_1, format_2
from tests.training import runs

IDS = mx.array([[3, 1, 4, 1, 5]])
each_format = pytest.mark.parametrize("fixture", [format_1, format_2], ids=["1", "2"])


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch, fixture):
    monkeypatch.chdir(tmp_path)
    format_2.write_inputs(tmp_path)
    shutil.copytree(fixture.RUN, "run")


@each_format
def test_a_stored_run_resumes_and_says_once_if_it_is_migrated(tmp_path, fixture):
    said = invoke("grpo", "--resume", "-o", "run", "--max-steps", 3).stderr
    assert ("This run is of format 1" in said) == (fixture is format_1)
    assert "has changed" not in said
    # The third step trains on saved groups, so no sampling comes between it and the checkpoint.
    ours, expected = (mx.load(str(path)) for path in ("run/adapters.safetensors", fixture.NEXT))
    assert all(mx.allclose(ours[name], expected[name], atol=1e-4) for name in expected)

    assert "format 1" not in invoke("grpo", "--resume", "-o", "run", "--max-steps", 4).stderr
    assert runs.logged_steps(tmp_path) == [1, 2, 3, 4]
    assert json.loads(Path("run/training.json").read_text())["format_version"] >= 2


@pytest.mark.parametrize(
    ("fixture", "prompt"), [(format_1, "3+3"), (format_2, "[Add.][3+3]>")], ids=["1", "2"]
)
def test_a_stored_run_is_evaluated_under_its_own_prompt(prompt):
    Path("own.jinja").unlink()
    flags = ["eval", "--adapter", "run", "-d", "held_out.jsonl", "--output", "samples.jsonl"]
    assert "--reward toy.py:first_id" in invoke(*flags, status=2).stderr
    assert result_of(*flags, "--reward", "toy.py:first_id")["adapter"]["reward"] > 0
    samples = map(json.loads, Path("samples.jsonl").read_text().splitlines())
    assert {sample["prompt"].removeprefix("<|begin_of_text|>") for sample in samples} == {prompt}


@each_format
def test_a_stored_run_reports_and_exports():
    assert "reward" in invoke("report", "run").stdout
    invoke("export", "run", "--format", "mlx", "-o", "fused")
    adapted = mlx_lm.load("model", adapter_path="run")[0](IDS)
    assert mx.allclose(mlx_lm.load("fused")[0](IDS), adapted, atol=1e-4)
    assert not mx.allclose(mlx_lm.load("model")[0](IDS), adapted, atol=1e-3)


@pytest.mark.parametrize("fixture", [format_1], ids=["1"])
def test_a_default_that_has_changed_is_named_and_written_into_the_runs_settings():
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('chat_template = "none"', ""))
    Path("rows.jsonl").write_text('{"system": "S", "problem": "1+1", "answer": "2"}\n' * 2)
    said = invoke("grpo", "--resume", "-o", "run", "--max-steps", 3).stderr
    assert f"--system-prompt '{ASK_FOR_BOX}' is now" in said and "--reward-messages is now" in said
    settings = tomllib.loads(config.read_text())
    assert (settings["system_prompt"], settings["reward_messages"]) == (ASK_FOR_BOX, True)


@pytest.mark.parametrize("fixture", [format_1], ids=["1"])
def test_a_run_on_the_format_alone_gets_its_rewards_named(caplog):
    settings = GrpoSettings(model="model", dataset="rows.jsonl", reasoning_rewards=True)
    assert migrate_settings(settings, [Problem("1+1")]).reward == ["format@0.2", "repetition@0.2"]
    assert "--reward format@0.2 --reward repetition@0.2 is now" in caplog.text
