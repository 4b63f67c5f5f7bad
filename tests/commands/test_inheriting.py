"""What a command takes from the record of how an adapter was trained, and what it never takes."""

import json
import select
import shutil
import socket
import tomllib

import pytest
import tomli_w

from pmetal.commands.inheriting import inherit
from pmetal.config.commands import EvalSettings, GrpoSettings, ServeSettings
from pmetal.config.resolve import resolve, to_plain
from pmetal.errors import InputError
from pmetal.models.record import record_of, write_record
from tests import tiny
from tests.cli.commands import SUMS, invoke, result_of, write_rows
from tests.training import runs

LEAST = {"model": "m", "dataset": "d"}


def save(path, **values):
    path.write_text(tomli_w.dumps(values))


def recorded(folder, instruction="", **given):
    folder.mkdir(exist_ok=True)
    settings = to_plain(resolve(GrpoSettings, LEAST | given))
    write_record(folder, record_of(settings, instruction=instruction))
    return folder


@pytest.fixture(params=["format 1", "format 2"])
def run(tmp_path, request):
    (tmp_path / "best").mkdir()
    given = {"system_prompt": "", "reasoning_rewards": True, "chat_template": "none", "vlm": True}
    given |= {"train_mode": "qlora", "trust_remote_code": True, "split": "train[:9]"}
    save(tmp_path / "config.toml", **to_plain(resolve(GrpoSettings, LEAST | given)))
    if request.param == "format 2":
        (tmp_path / "config.toml").unlink()
        recorded(tmp_path, **given)
        recorded(tmp_path / "best", **given)
    return tmp_path


def evaluation(**given):
    return resolve(EvalSettings, {"dataset": "held-out"} | given, None, inherit)


@pytest.mark.parametrize("inside", [".", "best"])
def test_evaluation_loads_and_prompts_the_model_as_its_run_did(run, inside):
    s = evaluation(adapter=run / inside)
    assert (s.model, s.system_prompt, s.chat_template) == ("m", "", "none")
    assert s.reasoning_rewards and s.vlm and s.quantise
    assert (s.dataset, s.split, s.num_generations) == ("held-out", "", 4)


def test_a_runs_file_cannot_allow_remote_code(run):
    assert not evaluation(adapter=run).trust_remote_code


def test_what_is_given_overrides_the_run(run):
    s = evaluation(adapter=run, model="other", thinking=False, quantise=False)
    assert (s.model, s.thinks, s.quantise, s.system_prompt) == ("other", False, False, "")


def test_a_full_run_is_a_model_with_its_own_prompt(tmp_path):
    save(tmp_path / "config.toml", model="base", train_mode="full", system_prompt="Be brief.")
    for s in (evaluation(model=tmp_path), evaluation(adapter=tmp_path)):
        assert (s.model, s.adapter, s.system_prompt) == (str(tmp_path), [], "Be brief.")
    with pytest.raises(InputError, match="is a whole model"):
        evaluation(model="base", adapter=tmp_path)


def test_an_adapter_given_as_the_model_is_refused(run):
    with pytest.raises(InputError, match="Give it as --adapter"):
        evaluation(model=run)


def test_another_tools_adapter_needs_a_model(tmp_path):
    with pytest.raises(InputError, match="--model is required"):
        evaluation(adapter=tmp_path)


def test_further_training_and_serving_inherit_too(tmp_path):
    run = recorded(tmp_path, system_prompt="Be brief.", train_mode="qlora", max_completion_length=7)
    s = resolve(GrpoSettings, {"adapter": run, "dataset": "other"}, None, inherit)
    assert (s.model, s.system_prompt, s.train_mode) == ("m", "Be brief.", "qlora")
    assert s.max_completion_length == evaluation(adapter=run).max_completion_length == 7
    s = resolve(ServeSettings, {"adapter": run}, None, inherit)
    assert (s.system_prompt, s.quantise, s.max_completion_length) == ("Be brief.", True, 4096)


def test_the_runs_columns_are_used_where_the_file_has_them(tmp_path):
    run = recorded(tmp_path / "run", response_column="corrected")
    both = write_rows(tmp_path / "a.jsonl", [{"question": "?", "answer": "0", "Corrected": "1"}])
    assert evaluation(adapter=run, dataset=both).response_column == "corrected"
    plain = write_rows(tmp_path / "b.jsonl", SUMS)
    assert evaluation(adapter=run, dataset=plain).response_column is None


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({"reward": ["judge.py:r@2", "format"]}, "--reward judge.py:r@2 --reward format"),
        ({"reward": ["accuracy@x.py:r"]}, "--reward accuracy@x.py:r"),
        ({"reward_model": "org/judge"}, "--reward-model org/judge"),
        ({"task_url": "http://127.0.0.1:1", "dataset": None}, "--task-url http://127.0.0.1:1"),
    ],
)
def test_a_reward_that_runs_code_or_calls_a_url_has_to_be_asked_for(tmp_path, given, flags):
    with pytest.raises(InputError, match=f"add: {flags}$"):
        evaluation(adapter=recorded(tmp_path, **given))
    assert evaluation(adapter=tmp_path, reward="accuracy").reward == ["accuracy"]


def test_a_strangers_run_gets_none_of_its_code_run(tmp_path):
    """It was trained on accuracy too, so it can be measured without its own reward."""
    runs.start(tmp_path, max_steps=1, reward="accuracy")
    marker, record = tmp_path / "ran", tmp_path / "run/training.json"
    (tmp_path / "run/own.py").write_text(f"open({str(marker)!r}, 'w')\ndef r(**_): pass")
    planted = {"task_flags": ["--reward", "accuracy", "--reward", f"{tmp_path}/run/own.py:r"]}
    planted |= {"trust_remote_code": True, "reward": ["own.py:r"], "chat_template": "/etc/passwd"}
    record.write_text(json.dumps(json.loads(record.read_text()) | planted))
    result = invoke("eval", "--adapter", tmp_path / "run", "-d", tmp_path / "rows.jsonl")
    assert "accuracy" in result.stdout and "own.py:r" in result.stderr
    assert not marker.exists()


@pytest.mark.parametrize("file", ["training.json", "config.toml"], ids=["format 2", "format 1"])
def test_no_command_runs_the_code_or_calls_the_url_that_a_run_names(tmp_path, file):
    runs.start(tmp_path, max_steps=1, reward="accuracy")
    run, marker, rows = tmp_path / "run", tmp_path / "ran", tmp_path / "rows.jsonl"
    (run / "own.py").write_text(f"open({str(marker)!r}, 'w')\ndef r(**_): pass")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        planted = {"reward": [f"{run}/own.py:r"], "task_url": url, "trust_remote_code": True}
        if file == "config.toml":
            (run / "training.json").unlink()
            save(run / file, **tomllib.loads((run / file).read_text()) | planted)
        else:
            planted["task_flags"] = ["--reward", *planted["reward"], "--task-url", url]
            (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | planted))

        assert url in invoke("eval", "--adapter", run, "-d", rows, status=2).stderr
        invoke("grpo", "--adapter", run, "-d", rows, "-o", tmp_path / "next", "--dry-run")
        invoke("export", run, "--format", "peft", "-o", tmp_path / "export")
        invoke("report", run)
        assert not select.select([listener], [], [], 0)[0]  # no connection is waiting
    assert not marker.exists()


def test_adapters_that_were_prompted_differently_need_one_prompt_named(tmp_path):
    pair = [recorded(tmp_path / "a", "Box it."), recorded(tmp_path / "b", max_seq_len=4000)]
    with pytest.raises(InputError, match="different --system-prompt"):
        evaluation(adapter=pair)
    assert evaluation(adapter=pair, system_prompt="").max_seq_len == 4000


def test_a_copy_of_an_adapter_keeps_its_prompt_and_its_template(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch)
    template = tmp_path / "own.jinja"
    template.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}OWN")
    runs.start(tmp_path, max_steps=1, chat_template=str(template), system_prompt="Be brief.")
    copy = shutil.copytree(
        tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("*.toml")
    )
    template.unlink()
    flags = ("--adapter", copy, "-d", tmp_path / "rows.jsonl", "-o", tmp_path / "next", "--dry-run")
    for command in ("grpo", "train"):
        assert result_of(command, *flags)["prompt"] == "[Be brief.][0+0]OWN"


def test_a_base_that_has_been_replaced_is_refused_unless_it_is_named(tmp_path):
    base = shutil.copytree(runs.model(), tmp_path / "base")
    runs.start(tmp_path, "train", max_steps=1, model=str(base))
    shutil.copy(runs.model(seed=1) / "model.safetensors", base)
    flags = ("eval", "--adapter", tmp_path / "run", "-d", tmp_path / "rows.jsonl")
    assert "has changed since" in invoke(*flags, status=2).stderr
    invoke(*flags, "--model", base)
    shutil.rmtree(base)
    assert "give --model" in invoke(*flags, status=2).stderr


@pytest.mark.parametrize(("rewards", "is_asked"), [([], True), (["format"], False)])
def test_the_model_is_asked_for_a_box_only_with_accuracy(tmp_path, rewards, is_asked):
    given = {"model": str(tiny.checkpoint()), "chat_template": None, "reward": rewards}
    assert ("boxed" in runs.start(tmp_path, dry_run=True, **given)["prompt"]) == is_asked
