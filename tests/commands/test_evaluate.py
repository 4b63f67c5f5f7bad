"""Held-out figures measure the task that is trained on, on problems that are not."""

import json

import pytest

from pmetal.errors import InputError
from tests.cli.commands import invoke, result_of
from tests.training import runs

TOY = ("--reward", runs.TOY + "low_ids")


@pytest.fixture(autouse=True)
def toy_reward(monkeypatch):
    runs.use_reward(monkeypatch)


def test_best_follows_the_tasks_reward_and_not_its_length_penalty(tmp_path, monkeypatch):
    async def rising(group, step):
        return [step + n / 10 for n in range(len(group.completions))]

    runs.use_reward(monkeypatch, rising)
    held_out = runs.write_rows(tmp_path / "held.jsonl", first=20)
    summary = runs.start(tmp_path, max_steps=2, eval_dataset=held_out, overlong_fraction=0.5)
    assert summary["held_out"] == {"metric": "reward", "before": 0, "after": 2, "step": 2}
    assert summary["best_step"] == 2 and runs.result(tmp_path, "run/best") == runs.result(tmp_path)
    change = summary["held_out_comparison"]
    assert (change["reward"], change["better"], change["p_value"]) == (2, 7, 2 / 2**7)
    last = runs.lines(tmp_path, "eval")[-1]
    assert last["eval/reward"] < last["eval/task_reward"] == 2 and last["eval/accuracy"] == 0


def test_training_problems_leave_the_held_out_set(tmp_path, caplog):
    mixed = runs.write_rows(tmp_path / "mixed.jsonl", first=4)
    runs.start(tmp_path, max_steps=1, eval_dataset=mixed)
    assert "3 of 7 evaluation problems are training problems too" in caplog.text
    saved = json.loads((tmp_path / "run/checkpoints/step-000001/state.json").read_text())
    assert len(saved["state"]["progress"]["last_scores"]) == 4

    with pytest.raises(InputError, match="All its problems are training problems"):
        runs.start(tmp_path, eval_dataset=str(tmp_path / "rows.jsonl"), overwrite=True)
    later = {
        "adapter": str(tmp_path / "run"),
        "dataset": runs.write_rows(tmp_path / "b.jsonl", first=50),
    }
    with pytest.raises(InputError, match="All its problems"):  # the adapter was trained on them
        runs.start(tmp_path / "next", eval_dataset=str(tmp_path / "rows.jsonl"), **later)

    flags = ("eval", "--adapter", tmp_path / "run", *TOY, "-d")
    partly, wholly = result_of(*flags, mixed), result_of(*flags, tmp_path / "rows.jsonl")
    assert (partly["problems"], partly["overlap"], partly["held_out"]) == (4, 3, True)
    assert (wholly["problems"], wholly["overlap"], wholly["held_out"]) == (7, 7, False)


def test_any_reward_is_measured_on_rows_with_no_gold_and_each_sample_is_saved(
    tmp_path, monkeypatch
):
    async def graded(group, step):
        return [10 * group.draw.index + n for n in range(len(group.completions))]

    runs.use_reward(monkeypatch, graded)
    (rows := tmp_path / "rows.jsonl").write_text(
        '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}'
    )
    flags = ("eval", "-m", runs.model(), "-d", rows, *TOY, "--max-completion-length", 2)
    result = result_of(*flags, "--num-generations", 3, "--output", tmp_path / "out.jsonl")
    assert (result["metric"], result["base"]["reward"], result["base"]["accuracy"]) == (
        "reward",
        11,
        None,
    )
    assert result["base"]["interval"] == pytest.approx([-13.841, 35.841], abs=1e-3)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["reward"] for line in lines] == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert "boxed" not in lines[0]["prompt"] and lines[0]["side"] == "base"

    assert "95% interval" in invoke(*flags, "--output", tmp_path / "out.jsonl").stdout
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 12
    assert "something other than samples" in invoke(*flags, "--output", rows, status=2).stderr


def test_several_adapters_are_each_measured_as_they_would_be_alone(tmp_path):
    runs.start(tmp_path / "a", "train", learning_rate=0.1)
    runs.start(tmp_path / "b", "train", learning_rate=0.1, lora_r=3, lora_targets="v_proj")
    flags = ("eval", "-d", runs.write_rows(tmp_path / "held.jsonl", first=20), *TOY)
    adapters = [("--adapter", tmp_path / name / "run") for name in "ab"]
    both = result_of(*flags, *adapters[0], *adapters[1])
    for adapter, together in zip(adapters, both["adapters"], strict=True):
        alone = result_of(*flags, *adapter)
        assert alone["base"] == both["base"] and alone["difference"] == together["difference"]
        assert alone["adapter"].items() <= together.items()
    assert both["adapters"][1]["difference_from_first"]["reward"] != 0
    assert "Against adapter 1" in invoke(*flags, *adapters[0], *adapters[1]).stdout


def test_completions_are_capped_to_the_models_context_and_longer_prompts_skipped(tmp_path, caplog):
    model = runs.tiny.checkpoint(num_hidden_layers=1, max_position_embeddings=16)
    rows = tmp_path / "long.jsonl"
    rows.write_text("\n".join(json.dumps({"prompt": "x" * n}) for n in (4, 12, 15, 16)))
    summary = runs.start(
        tmp_path, model=str(model), dataset=str(rows), max_completion_length=9, max_steps=1
    )
    assert (summary["problems"], summary["skipped_rows"]) == (3, 1)
    longest = {}
    for line in runs.lines(tmp_path, name="completions.jsonl"):
        longest[len(line["prompt"])] = max(line["length"], longest.get(len(line["prompt"]), 0))
    assert longest == {4: 9, 12: 4, 15: 1}
    assert "context holds 16 tokens" in caplog.text and "fill the model's context" in caplog.text
