"""The examples on a tiny model, and the one prompt that a task has in every command."""

import json
import runpy
from pathlib import Path

import pytest

from pmetal.commands.call_reader import read_calls_as
from pmetal.commands.inheriting import inherit
from pmetal.commands.inputs import read_rows
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import EvalSettings, ServeSettings, TrainSettings
from pmetal.config.resolve import resolve
from pmetal.errors import InputError
from pmetal.models.record import read_record
from pmetal.models.replies import taught_group
from pmetal.reporting.health import Health
from tests.cli.commands import invoke, result_of, write_rows
from tests.rewards.groups import scorer_of, totals
from tests.rewards.tasks.rows import dry_run, scored
from tests.tiny import checkpoint

ROOT = Path(__file__).parents[3]
SHORT = ["--max-steps", 1, "--prompts-per-step", 1, "--max-completion-length", 2]
LABELLED = [{"text": f"Text {n}", "label": label} for n, label in enumerate(["ham", "spam"] * 2)]


def trained(tmp_path, rows, *flags):
    rows, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    invoke("train", "-m", checkpoint(), "-d", rows, "-o", run, *SHORT, *flags)
    return run


def test_the_datasets_are_generated_and_their_splits_share_no_prompt(tmp_path):
    runpy.run_path(str(ROOT / "datasets" / "generate_tasks.py"))["write"](tmp_path)
    files = list(tmp_path.iterdir())
    assert all(p.read_bytes() == (ROOT / "datasets" / p.name).read_bytes() for p in files)
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len({row.get("text") or row["question"] for row in rows}) == len(rows) == 1500


@pytest.mark.parametrize(
    ("name", "rows", "reward"),
    [
        ("classification", "reviews", "exact"),
        ("extraction", "people", "json"),
        ("sql", "queries", "sql"),
        ("python", "functions", "python_tests"),
    ],
)
def test_each_example_runs(tmp_path, monkeypatch, caplog, name, rows, reward):
    monkeypatch.chdir(ROOT)
    flags = ["-m", checkpoint(), "--split", "train[:2]", *SHORT, "--reward", reward]
    if (warm := Path(f"examples/{name}-warm.toml")).exists():
        invoke("train", "--config", warm, "-o", tmp_path / "warm", *flags)
        flags += ["--adapter", tmp_path / "warm"]
    flags += ["--eval-dataset", f"datasets/{rows}_test.jsonl:[:2]", "--num-generations", 2]
    run = tmp_path / "run"
    summary = result_of("grpo", "--config", f"examples/{name}.toml", "-o", run, *flags)
    assert summary["ok"] and summary["held_out"]["metric"] == "reward"
    logged = json.loads((run / "completions.jsonl").read_text().splitlines()[0])
    assert logged["rewards"] == {reward: 0} and read_record(run).instruction in logged["prompt"]
    assert "Reply with only" in logged["prompt"] and "was trained under" not in caplog.text
    if warm.exists():
        with pytest.raises(InputError, match=f"add: --reward {reward}"):
            resolve(EvalSettings, {"adapter": run, "dataset": "rows.jsonl"}, None, inherit)
    else:
        assert [score.total for score in scored(reward, run / "completions.jsonl")] == [0, 0]


def test_eval_serve_and_an_export_keep_the_labels_of_training(tmp_path):
    run, asked = trained(tmp_path, LABELLED, "--reward", "exact"), "these labels: ham, spam"
    held_out = write_rows(tmp_path / "test.jsonl", [{"text": "New", "label": "spam"}])
    invoke("eval", "--adapter", run, "-d", held_out, "-o", tmp_path / "samples.jsonl")
    sample = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    assert asked in sample["prompt"] and list(sample["rewards"]) == ["exact"]

    invoke("export", run, "--format", "mlx", "-o", tmp_path / "fused")
    assert asked in (tmp_path / "fused" / "README.md").read_text()
    chat = ModelFiles.find(
        resolve(ServeSettings, {"model": tmp_path / "fused"}, None, inherit)
    ).chat
    for own in ("Be kind.", chat.instruction):
        system, _ = chat.instruct(
            [{"role": "system", "content": own}, {"role": "user", "content": "?"}]
        )
        assert system["content"].startswith(own) and system["content"].count(asked) == 1


def test_another_task_gets_its_own_instruction_with_a_warning(tmp_path, caplog):
    run = trained(tmp_path, LABELLED, "--reward", "exact")
    other = write_rows(tmp_path / "other.jsonl", [{"text": x, "label": x * 2} for x in "ab"])
    assert "labels: aa, bb" in dry_run(other, "--adapter", run, "--reward", "exact")["prompt"]
    assert "was trained under the instruction" in caplog.text


def test_eval_takes_the_schema_from_the_record_and_follows_no_path(tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"required": ["a"]}')
    rows = [{"text": "?", "answer": {"a": 1}}]
    run = trained(tmp_path, rows, "--reward", "json", "--json-schema", schema)
    schema.unlink()
    settings = resolve(EvalSettings, {"adapter": run, "dataset": rows}, None, inherit)
    assert (settings.reward, settings.json_schema) == (["json"], '{"required": ["a"]}')


def test_a_gold_call_is_taught_as_the_model_writes_calls_and_read_back():
    row = {
        "query": "?",
        "tools": [{"name": "add"}],
        "answers": [{"name": "add", "arguments": {"a": 1}}],
    }
    settings = TrainSettings(model=str(checkpoint()), dataset=[row], reward=["json"])
    chat = ModelFiles.find(settings).chat
    taught = taught_group(chat, read_rows(settings).problems[0])
    with scorer_of("json") as scorer:
        read_calls_as(chat, scorer)
        assert "<tool_call>" in taught.completions[0].text and totals(scorer, taught) == [1]


def test_a_solved_task_is_not_blamed_on_its_reward():
    health, metrics = Health({}), {"frac_reward_zero_std": 1, "rewards/json/mean": 1}
    [warning] = [text for _ in range(3) for text in health.observe(metrics)]
    assert "all right" in warning
