"""What goes with the weights of an export or a full run, and what must stay behind."""

import json
import shutil

import pytest

from pmetal.checkpoints.result import write_result
from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.export.export import export_run
from pmetal.models.companions import write_companions
from pmetal.models.files import read_config
from pmetal.models.loading import load_policy
from pmetal.models.record import TrainingRecord, read_record, write_record
from pmetal.models.template import TRANSCRIPT
from pmetal.models.vocabulary import load_tokenizer
from tests import tiny, tiny_vision
from tests.export.trained_runs import make_run

TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
BOS = "<|begin_of_text|>"


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(tiny.checkpoint("llama"), tmp_path / "base")


def run_on(base, **record):
    run = base.with_name("run")
    make_run(run, "llama")
    write_record(run, TrainingRecord(model=str(base), **record))
    return run


def edit(folder, name, **changes):
    (folder / name).write_text(json.dumps(read_config(folder, name) | changes))


def prompt_of(folder):
    messages = [{"role": "user", "content": "Hi"}]
    tokenizer = load_tokenizer(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("format", "record", "prompt"),
    [
        ("peft", {"template": TEMPLATE}, "[Hi]"),
        ("hf", {"template": TEMPLATE}, "[Hi]"),
        ("mlx", {"template": {"default": TEMPLATE, "tool_use": "tools"}}, "[Hi]"),
        ("mlx", {"template": TEMPLATE, "is_raw": True}, BOS + "Hi"),
        ("mlx", {"template": TRANSCRIPT}, BOS + "User: Hi\n\nAssistant:"),
    ],
)
def test_an_export_prompts_as_training_did(tmp_path, base, format, record, prompt):
    (base / "chat_template.jinja").write_text("the base's")
    out = export_run(run_on(base, **record), format, tmp_path / "out").output
    assert prompt_of(out) == prompt and read_record(out).template == record["template"]
    (out / "chat_template.jinja").unlink(missing_ok=True)  # older programs read the other copy
    assert prompt_of(out) == prompt


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_full_run_gets_the_template_and_only_trusted_code(tmp_path, base, is_trusted):
    (base / "extra.py").write_text("raise SystemExit")
    policy, out = load_policy(base, ModelSettings(model="tiny")), tmp_path / "out"
    record = TrainingRecord(model=str(base), template=TEMPLATE)
    write_result(policy, record, base, out, {}, trust_remote_code=is_trusted)
    assert prompt_of(out) == "[Hi]" and (out / "extra.py").exists() == is_trusted
    assert {"rope_theta", "rope_parameters"} <= read_config(out).keys()


@pytest.mark.parametrize(
    ("family", "size", "expected"),
    [
        ("smolvlm", 48, {"do_image_splitting": False, "size": {"longest_edge": 64}}),
        ("smolvlm", 128, {"do_image_splitting": True, "size": {"longest_edge": 128}}),
        ("qwen2_vl", 120, {"size": {"shortest_edge": 56**2, "longest_edge": 112**2}}),
        ("qwen3_vl", 32, {"min_pixels": 32**2, "max_pixels": 32**2}),
    ],
)
def test_the_processor_gets_the_trained_image_size(tmp_path, family, size, expected):
    base = shutil.copytree(tiny_vision.checkpoint(family), tmp_path / "base")
    nested = {"image_processor": read_config(base, "preprocessor_config.json")}
    (base / "processor_config.json").write_text(json.dumps(nested))
    record = TrainingRecord(model="base", vlm=True, max_image_size=size)
    write_companions(tmp_path, base, record, trust_remote_code=False)
    options = read_config(tmp_path, "preprocessor_config.json")
    assert options == options | expected
    assert options == read_config(tmp_path, "processor_config.json")["image_processor"]


@pytest.mark.parametrize("format", ["peft", "hf"])
def test_no_file_of_an_export_has_a_path_or_an_address(tmp_path, base, format):
    edit(base, "config.json", _name_or_path="/home/me/base")
    edit(base, "tokenizer_config.json", name_or_path="/home/me/base", vocab_file="/home/me/v")
    flags = ["--reward", "/home/me/judge.py:r@0.5", "--reward", "accuracy"]
    flags += ["--reward-model", "/home/me/rm", "--task-url", "http://me:key@app.invalid/x"]
    flags += ["--judge-url", "https://app.invalid/v1", "--reward-model-template", "{prompt}/"]
    for flag in ("--judge-model", "--judge-rubric", "--database-dir"):
        flags += [flag, "/home/me/x"]
    tools = ["--tools", "/home/me/tools.py", "--environment", "/home/me/env.py:Game"]
    run = run_on(
        base, task_flags=flags, tool_flags=tools, details={"dataset": "/home/me/sums.jsonl"}
    )
    out = export_run(run, format, tmp_path / "out").output
    for file in out.iterdir():
        for private in ("/home/me", "app.invalid", str(tmp_path)):
            assert private.encode() not in file.read_bytes(), file.name
    record = read_record(out)
    assert (record.model, record.details["dataset"]) == ("base", "sums.jsonl")
    assert record.task_flags[1::2] == [
        *("judge.py:r@0.5", "accuracy", "rm", "URL", "URL", "{prompt}/", "x", "x", "x")
    ]
    assert record.tool_flags == ["--tools", "tools.py", "--environment", "env.py:Game"]


@pytest.mark.parametrize(
    "name",
    ["base/LICENSE", "run/training.json", "run/adapter_config.json", "run/adapters.safetensors"],
)
def test_a_link_to_a_private_file_is_not_exported(tmp_path, base, name):
    run = run_on(base)
    (tmp_path / name).touch()
    (tmp_path / name).symlink_to((tmp_path / name).rename(tmp_path / "private"))
    with pytest.raises(InputError, match="outside that folder"):
        export_run(run, "hf", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_card_gives_the_instruction_that_was_used(tmp_path, base):
    out = export_run(run_on(base, instruction="Be brief."), "peft", tmp_path / "out").output
    card = (out / "README.md").read_text()
    assert "Be brief." in card and "boxed" not in card
