import base64
import json
import shutil
import sys
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten

from pmetal.cli.main import main
from pmetal.commands.grpo import run
from pmetal.commands.loading import ModelFiles
from pmetal.commands.train import run as run_sft
from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.config.resolve import resolve
from pmetal.export.export import export_run
from pmetal.models.adapter_import import read_adapter
from pmetal.models.vision.processors import IdeficsProcessor, QwenProcessor
from pmetal.records import Problem
from tests import tiny
from tests.engine.eager import draft_every_guess
from tests.oracles.record_vision import COMPLETION
from tests.tiny_vision import checkpoint, mixed_problems, model_files, pack_of, picture


@pytest.fixture
def rows(tmp_path):
    """A path, no image, and a chat with a data URI and a path."""
    (tmp_path / "a.png").write_bytes(picture((100, 70), 1))
    (tmp_path / "b.png").write_bytes(picture((40, 60), 2))
    uri = "data:image/png;base64," + base64.b64encode(picture((56, 56), 3)).decode()
    parts = [{"type": "image_url", "image_url": {"url": uri}}, {"type": "image", "image": "b.png"}]
    lines = [
        {"prompt": "What is it?", "image": "a.png"},
        {"prompt": "Say hello."},
        {"prompt": [{"role": "user", "content": [*parts, {"type": "text", "text": "Alike?"}]}]},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path / "rows.jsonl"


def train(family, rows, name="run", **settings):
    settings = {
        **{"model": checkpoint(family), "vlm": True, "dataset": rows},
        **{"output": rows.with_name(name), "max_steps": 2, "prompts_per_step": 3},
        **{"num_generations": 4, "max_completion_length": 5, "learning_rate": 1e-2},
        "reward": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
    } | settings
    assert run(resolve(GrpoSettings, settings))["ok"]
    lines = map(json.loads, (settings["output"] / "metrics.jsonl").read_text().splitlines())
    steps = [line for line in lines if line["event"] == "step"]
    assert all(step["grad_norm"] > 0 for step in steps)
    return settings["output"], steps


def logprobs(files, adapter=None):
    policy = files.load()
    if adapter:
        policy.load_adapter(read_adapter(adapter).renamed_for(policy.model))
    pack = pack_of([files.chat.render(mixed_problems()[0])], COMPLETION)
    return np.array(policy.logprobs(pack, 1.0)[0])


@pytest.mark.parametrize(
    ("family", "settings", "gap"),
    [
        ("qwen3_vl", {"algorithm": "gspo", "beta": 0.1, "speculative": True}, 1e-4),
        ("idefics3", {"algorithm": "dapo", "train_mode": "qlora", "grpo_kv_bits": 8}, 0.02),
    ],
)
def test_each_picture_is_encoded_once_for_sampling_reference_updates_and_epochs(
    family, settings, gap, rows, monkeypatch
):
    kind = IdeficsProcessor if family == "idefics3" else QwenProcessor
    encoded, encode = Counter(), kind.encode
    monkeypatch.setattr(kind, "encode", lambda *a: encoded.update([a[2]]) or encode(*a))
    draft_every_guess(monkeypatch)
    output, steps = train(family, rows, **settings)
    drafted = any(step["speculative/acceptance_rate"] is not None for step in steps)
    assert drafted == ("speculative" in settings)
    assert list(encoded.values()) == [1, 1, 1]
    assert steps[0]["sampling/logp_diff_mean"] < gap
    export_run(output, "peft", output / "peft")
    files = model_files(family)
    np.testing.assert_allclose(logprobs(files, output / "peft"), logprobs(files, output), atol=1e-5)


def test_a_resumed_run_equals_an_unbroken_one_and_fuses(rows):
    whole, _ = train("qwen2_vl", rows, "whole")
    train("qwen2_vl", rows, max_steps=1)
    resumed, _ = train("qwen2_vl", rows, resume=True)
    expected = logprobs(model_files("qwen2_vl"), whole)
    np.testing.assert_array_equal(logprobs(model_files("qwen2_vl"), resumed), expected)
    fused = export_run(whole, "hf", whole / "hf").output
    np.testing.assert_allclose(logprobs(model_files("qwen2_vl", model=str(fused))), expected, 1e-4)


def test_full_training_changes_the_language_model_alone(rows):
    output, _ = train("qwen2_5_vl", rows, train_mode="full", max_steps=1)
    before, after = (
        model_files("qwen2_5_vl", model=str(m)).load().model
        for m in (checkpoint("qwen2_5_vl"), output)
    )

    pairs = zip(tree_flatten(before.parameters()), tree_flatten(after.parameters()), strict=True)
    for (name, old), (_, new) in pairs:
        assert mx.array_equal(old, new).item() == name.startswith("vision_tower"), name


def test_a_warm_start_learns_replies_that_only_the_pictures_tell_apart(tmp_path):
    rows = [{"problem": "?", "image": picture((56, 56), n), "solution": "xy"[n]} for n in range(2)]
    settings = {"model": checkpoint(), "vlm": True, "dataset": rows, "system_prompt": ""}
    settings |= {"output": tmp_path, "max_steps": 30, "prompts_per_step": 2, "learning_rate": 3e-3}
    run_sft(resolve(TrainSettings, settings))
    files = model_files("qwen2_vl")
    policy = files.load()
    policy.load_adapter(read_adapter(tmp_path).renamed_for(policy.model))
    prompts = [files.chat.render(Problem("?", images=(row["image"],))) for row in rows]
    scores = policy.logprobs(pack_of(prompts, tuple(b"x"), tuple(b"y")), 1.0)[0].reshape(2, 2)
    assert scores.argmax(1).tolist() == [0, 1]


@pytest.fixture
def command(rows, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load", None)  # all of these are settled before that

    def invoke(model, *flags):
        words = ["grpo", "-m", model, "-d", rows, "-o", rows.with_name("run"), *flags]
        return CliRunner().invoke(main, [*map(str, words), "--reward", "repetition"])

    return invoke


def assert_refused(result, *phrases):
    assert result.exit_code == 2, result.output
    assert all(phrase in " ".join(result.stderr.split()) for phrase in phrases), result.stderr


def test_a_missing_picture_is_named_with_its_row_or_skipped(command, rows):
    rows.with_name("b.png").unlink()
    assert_refused(command(checkpoint(), "--vlm"), "line 3", "b.png is missing", "--skip-bad-rows")
    result = command(checkpoint(), "--vlm", "--skip-bad-rows", "--dry-run", "--json")
    assert json.loads(result.stdout)["problems"] == 2


def test_images_without_vlm_and_vlm_without_a_known_vision_model_are_refused(command, tmp_path):
    assert_refused(command(checkpoint()), "line 1 has an image", "Add --vlm")
    assert_refused(
        command(tiny.checkpoint("qwen3"), "--vlm"), "text model (qwen3)", "without --vlm"
    )
    other = shutil.copytree(checkpoint(), tmp_path / "other")
    (other / "preprocessor_config.json").unlink()
    assert_refused(command(other, "--vlm"), "preprocessor_config.json")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"model_type": "llava"}))
    assert_refused(command(other, "--vlm"), "cannot train (llava)", "Qwen2-VL")


def test_a_missing_extra_says_how_to_install_it(command, monkeypatch):
    model = checkpoint()
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    assert_refused(command(model, "--vlm"), "pip install '.[vlm]'")


def test_a_step_runs_on_mathvision_as_it_is(public_data, tmp_path):
    source = public_data / "mathvision" / "sample.jsonl"
    _, steps = train("qwen2_vl", source, output=tmp_path, max_steps=1, max_image_size=112)
    assert steps[0]["sampling/logp_diff_mean"] < 1e-4
