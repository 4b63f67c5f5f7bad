import asyncio
import errno
import json
import random
import resource
import shutil
import time
import tomllib
import tracemalloc
from datetime import date
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from pmetal.checkpoints import store
from pmetal.checkpoints.state import SavedState
from pmetal.errors import InputError, Interrupted, RunError
from pmetal.evaluation.evaluator import Evaluation, Evaluator
from pmetal.ops import device
from tests.training import runs
from tests.training.runs import logged_steps, result, resume, start


@pytest.fixture(autouse=True)
def toy_reward(monkeypatch):
    runs.use_reward(monkeypatch)


def comparable(folder):
    """All that a run logs, but for times and memory."""
    noisy = ("time", "memory", "tokens_per_s", "kv_bytes")
    steps = [
        {name: x for name, x in line.items() if not any(part in name for part in noisy)}
        for line in runs.lines(folder, "step")
    ]
    return steps, runs.lines(folder, name="completions.jsonl"), result(folder)


@pytest.mark.parametrize(
    "given",
    [
        {"lora_dropout": 0.1},
        {"dapo": True},
        {"async_rewards": True, "max_policy_age": 2},
        {"dapo": True, "async_rewards": True},
        {"train_mode": "full", "beta": 0.1, "dtype": "bfloat16"},
        {"command": "train"},
    ],
    ids=lambda given: "+".join(given),
)
@pytest.mark.usefixtures("on_cpu")
def test_four_steps_equal_two_a_resume_and_two_more(tmp_path, given):
    whole = start(tmp_path / "whole", **given)
    start(tmp_path / "parts", max_steps=2, **given)
    halfway = result(tmp_path / "parts")
    parts = resume(tmp_path / "parts", given.get("command", "grpo"), max_steps=4)

    assert comparable(tmp_path / "parts") == comparable(tmp_path / "whole")
    assert result(tmp_path / "parts") != halfway
    assert logged_steps(tmp_path / "parts") == [1, 2, 3, 4]
    for name in ("ok", "steps", "train_loss", "reward_mean"):
        assert parts[name] == whole[name]


@pytest.mark.parametrize("fate", ["changed", "deleted"])
@pytest.mark.usefixtures("on_cpu")
def test_the_reference_survives_whatever_becomes_of_the_warm_start(tmp_path, fate):
    start(tmp_path / "warm", "train", max_steps=1, lora_alpha=3)
    given = {"adapter": str(tmp_path / "warm/run"), "beta": 0.5}
    start(tmp_path / "whole", **given)
    start(tmp_path / "parts", max_steps=2, **given)
    shutil.rmtree(tmp_path / "warm")
    if fate == "changed":
        start(tmp_path / "warm", "train", max_steps=1, lora_r=3, lora_targets="q_proj")
    resume(tmp_path / "parts", max_steps=4)

    assert comparable(tmp_path / "parts") == comparable(tmp_path / "whole")
    first, *_, last = (line["kl"] for line in runs.lines(tmp_path / "parts", "step"))
    assert first == 0 < last


def test_a_warm_start_keeps_its_exact_values_in_a_bfloat16_model(tmp_path):
    start(tmp_path / "warm", "train", max_steps=1)
    given = {"adapter": str(tmp_path / "warm/run"), "dtype": "bfloat16", "beta": 0.1}
    start(tmp_path, max_steps=1, learning_rate=1e-30, **given)
    assert result(tmp_path) == result(tmp_path / "warm")
    assert runs.lines(tmp_path, "step")[0]["kl"] == 0


@pytest.mark.usefixtures("on_cpu")
def test_an_interrupted_evaluation_is_made_up_and_logged_once(tmp_path, monkeypatch):
    held_out = [{"problem": f"{n}?"} for n in range(4)]
    (rows := tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, held_out)))
    given = {"eval_dataset": str(rows), "eval_every": 2}
    whole = start(tmp_path / "whole", **given)

    evaluate = Evaluator.evaluate
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="Step 2 is saved"):
        patch.setattr(
            Evaluator,
            "evaluate",
            lambda self, step: runs.send("SIGTERM") if step else evaluate(self, 0),
        )
        start(tmp_path / "parts", **given)
    assert logged_steps(tmp_path / "parts", "eval") == [0]
    resume(tmp_path / "parts", max_steps=2)
    parts = resume(tmp_path / "parts", max_steps=4)

    assert logged_steps(tmp_path / "parts", "eval") == [0, 2, 4]
    assert comparable(tmp_path / "parts") == comparable(tmp_path / "whole")
    assert parts["best_step"] == whole["best_step"]
    assert result(tmp_path / "parts", "run/best") == result(tmp_path / "whole", "run/best")


def test_scores_on_other_held_out_rows_are_not_compared(tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.8, 0.3, 0.2])
    monkeypatch.setattr(Evaluator, "evaluate", lambda *_: Evaluation({}, "reward", (next(scores),)))
    start(tmp_path, max_steps=1, eval_dataset=runs.write_rows(tmp_path / "a.jsonl", first=20))
    moved = resume(tmp_path, max_steps=2, eval_dataset=runs.write_rows(tmp_path / "b.jsonl", 7, 20))
    assert (moved["best_step"], moved["held_out"]["before"]) == (1, 0.1)
    other = resume(tmp_path, max_steps=3, eval_dataset=runs.write_rows(tmp_path / "c.jsonl", 7, 40))
    assert (other["best_step"], other["held_out"]) == (3, None)
    assert resume(tmp_path, max_steps=4, max_completion_length=2)["best_step"] == 4


def test_a_resume_keeps_the_memory_plan_while_it_fits(tmp_path, monkeypatch):
    def plan(act, free, **given):
        monkeypatch.setattr(device, "working_set_bytes", lambda: int(free * 1e9))
        return act(tmp_path, **given)["memory_plan"]

    first = plan(start, 3.000000007, max_steps=1)
    assert plan(resume, 9, max_steps=2) == first
    assert plan(resume, 2.9, max_steps=3) == first
    assert plan(resume, 9, max_steps=4, max_memory=5)["budget_gb"] == 5


def test_only_the_last_checkpoints_are_kept_and_a_damaged_one_is_passed_over(tmp_path, caplog):
    start(tmp_path, max_steps=5, checkpoint_every=1)
    expected, saved = comparable(tmp_path), tmp_path / "run/checkpoints"
    assert runs.checkpoints(tmp_path) == ["step-000003", "step-000004", "step-000005"]

    def flip(content):
        return content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]

    for name, damage in [
        ("m.safetensors", flip),
        ("weights.safetensors", lambda content: content[:100]),
        ("state.json", lambda content: content.replace(b'"drawn": 15', b'"drawn": 16')),
        ("state.json", lambda content: b"[]"),
    ]:
        path = saved / "step-000005" / name
        path.write_bytes(damage(path.read_bytes()))
        caplog.clear()
        resume(tmp_path)
        assert "step-000005 is damaged" in caplog.text
        assert comparable(tmp_path) == expected

    for path in saved.glob("*/v.safetensors"):
        path.unlink()
    with pytest.raises(InputError, match="Every checkpoint"):
        resume(tmp_path)


def test_what_cannot_be_resumed_is_named_and_the_run_is_untouched(tmp_path):
    model = shutil.copytree(runs.model(), tmp_path / "model")
    start(tmp_path, max_steps=1, model=str(model))
    before = runs.contents(tmp_path / "run")

    for given, message in [
        ({"model": str(runs.model(seed=1))}, f"The model has changed.*{model}"),
        (
            {"dataset": runs.write_rows(tmp_path / "new.jsonl", 8)},
            "dataset has changed.*rows.jsonl",
        ),
        ({"lora_r": 3}, "--lora-r was 2 and is now 3"),
        ({"dapo": True}, "--algorithm was grpo and is now dapo"),
        ({"adapter": str(tmp_path)}, "did not start from an --adapter"),
    ]:
        with pytest.raises(InputError, match=message):
            resume(tmp_path, max_steps=2, **given)
    assert runs.contents(tmp_path / "run") == before

    state = tmp_path / "run/checkpoints/step-000001/state.json"
    state.write_text(state.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        resume(tmp_path)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="trained weights but no checkpoint"):
        resume(tmp_path)


def test_files_may_move_and_other_changes_are_announced(tmp_path, caplog):
    start(tmp_path, max_steps=1)
    model = shutil.copytree(runs.model(), tmp_path / "moved")
    rows = (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    caplog.clear()
    resume(tmp_path, max_steps=2, model=model, dataset=rows, learning_rate=0.5)
    assert [r.getMessage() for r in caplog.records if r.name.endswith("resuming")][-1:] == [
        "--learning-rate was 0.01, and from here on is 0.5."
    ]
    assert [line["learning_rate"] for line in runs.lines(tmp_path, "step")] == [0.01, 0.5]


def test_a_changed_template_or_tokenizer_is_refused_and_a_changed_reward_is_noted(tmp_path, caplog):
    model, reward = shutil.copytree(runs.model(), tmp_path / "model"), tmp_path / "toy.py"
    shutil.copy(runs.TOY[:-1], reward)
    start(tmp_path, max_steps=1, model=str(model), chat_template=None, reward=f"{reward}:low_ids")
    reward.write_text(reward.read_text() + "# fixed\n")
    assert resume(tmp_path, max_steps=2)["ok"] and "toy.py has changed" in caplog.text

    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(InputError, match="chat template has changed"):
        resume(tmp_path, max_steps=3)
    (model / "generation_config.json").write_text('{"eos_token_id": 7}')
    with pytest.raises(InputError, match="tokenizer has changed"):
        resume(tmp_path, max_steps=3)


def test_a_resume_keeps_the_date_that_the_template_saw(tmp_path, monkeypatch):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with monkeypatch.context() as patch:
        patch.setattr("pmetal.models.chat.date", SimpleNamespace(today=lambda: date(1999, 12, 31)))
        start(tmp_path, max_steps=1, chat_template=str(template))
    resume(tmp_path, max_steps=2)
    assert {line["prompt"][:4] for line in runs.lines(tmp_path, name="completions.jsonl")} == {
        "1999"
    }


def test_a_checkpoint_is_written_when_the_minutes_have_passed(tmp_path, monkeypatch):
    clock = [0]

    async def four_minutes_a_step(group, step):
        clock[0] = 240 * step
        return await runs.low_ids(group, step)

    runs.use_reward(monkeypatch, four_minutes_a_step)
    monkeypatch.setattr(
        "pmetal.training.recorder.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    start(tmp_path, max_steps=7, max_completion_length=1)
    assert runs.checkpoints(tmp_path) == ["step-000003", "step-000006", "step-000007"]


@pytest.mark.usefixtures("on_cpu")
def test_a_checkpoint_does_not_wait_for_a_reward_that_hangs(tmp_path, monkeypatch):
    async def hanging(group, step):
        await asyncio.sleep(600 if step == 3 else 0)
        return await runs.low_ids(group, step)

    start(tmp_path / "whole", async_rewards=True)
    with monkeypatch.context() as patch:
        runs.use_reward(patch, hanging)
        patch.setattr("pmetal.rollout.collector._GRACE_S", 0.1)
        start(tmp_path, async_rewards=True, max_steps=2)
    resume(tmp_path, max_steps=4)
    assert comparable(tmp_path) == comparable(tmp_path / "whole")


@pytest.mark.usefixtures("on_cpu")
def test_a_run_follows_its_folder_when_that_is_moved(tmp_path, monkeypatch):
    def at_step_2(action):
        async def score(group, step):
            if step == 2 and (tmp_path / "run").exists():
                action(tmp_path / "run")
            return await runs.low_ids(group, step)

        runs.use_reward(monkeypatch, score)

    start(tmp_path / "whole")
    (tmp_path / "moved").mkdir()
    at_step_2(lambda run: run.rename(tmp_path / "moved/run"))
    assert start(tmp_path, checkpoint_every=1)["output"] == str(tmp_path / "moved/run")
    assert comparable(tmp_path / "moved") == comparable(tmp_path / "whole")
    assert not (tmp_path / "run").exists()

    at_step_2(shutil.rmtree)
    with pytest.raises(RunError, match="was deleted"):
        start(tmp_path)
    assert not (tmp_path / "run").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    start(tmp_path / "whole", lora_r=16)
    start(tmp_path, max_steps=2, lora_r=16)
    before = runs.contents(tmp_path / "run/checkpoints"), result(tmp_path)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # the logs fit, tensors do not
    try:
        with pytest.raises(RunError, match=r"Cannot write to .*Make room.*Step 2 is saved.*resume"):
            resume(tmp_path, max_steps=4, checkpoint_every=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (runs.contents(tmp_path / "run/checkpoints"), result(tmp_path)) == before
    assert runs.summary(tmp_path)["ok"] is False
    assert not list(tmp_path.rglob("*partial"))
    resume(tmp_path)
    assert comparable(tmp_path) == comparable(tmp_path / "whole")


def test_a_checkpoint_without_its_result_gets_it_on_resume(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"No space.*Step 1 is saved"),
    ):
        patch.setattr("pmetal.checkpoints.result.write_adapter", full)
        start(tmp_path, max_steps=1)
    assert resume(tmp_path)["ok"]
    assert result(tmp_path) and logged_steps(tmp_path) == [1]


def test_a_checkpoint_is_written_and_read_with_no_copy_in_memory(tmp_path):
    tensors = {f"layer{n}": mx.full((512, 512), float(n)) for n in range(8)}
    mx.eval(tensors)
    mx.reset_peak_memory()
    held = mx.get_active_memory()
    tracemalloc.start()
    state = SavedState(command="", settings={}, model="", dataset="", lora_scale=1, budget_bytes=[])
    saved = store.Checkpoint(1, state, dict.fromkeys(("weights", "m", "v"), tensors))
    store.save_checkpoint(tmp_path, saved)
    loaded = store.load_checkpoint(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + mx.get_peak_memory() - held < 2 * tensors["layer0"].nbytes
    assert mx.array_equal(loaded.tensors["v"]["layer7"], tensors["layer7"])


def test_a_run_repeats_from_its_config_in_another_directory(tmp_path, monkeypatch):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    shutil.copytree(runs.model(), "model")
    shutil.copy(runs.TOY[:-1], "toy.py")
    start(
        tmp_path / "here", model="model", dataset="rows.jsonl", reward="toy.py:low_ids", dapo=True
    )
    config = tmp_path / "here/run/config.toml"
    monkeypatch.chdir(tmp_path / "there")
    runs.run_with("grpo", {"output": "run"}, config)

    assert comparable(tmp_path / "there") == comparable(tmp_path / "here")
    assert tomllib.loads(config.read_text())["epsilon_high"] == 0.28


@pytest.mark.slow
@pytest.mark.skipif(device.on_gpu(), reason="only a CPU repeats bit for bit")
def test_killed_at_twenty_random_moments_a_run_reaches_the_same_adapter(tmp_path):
    given = {"max_steps": 90, "async_rewards": True, "checkpoint_every": 1}
    given |= {"eval_dataset": str(tmp_path / "held.jsonl"), "eval_every": 3, "learning_rate": 1e-4}
    (tmp_path / "held.jsonl").write_text('{"problem": "a"}\n{"problem": "b"}\n')
    start(tmp_path / "whole", **given)
    steps = runs.lines(tmp_path / "whole", "step")
    step_s = sum(line["time/step_s"] for line in steps) / len(steps)

    command, moments = runs.flags(tmp_path, resume=True, **given), random.Random(0)
    for kill in range(20):
        began, log = time.time(), tmp_path / "run/summary.json"
        with runs.spawn(command) as process:
            if kill % 5 == 0:  # while it loads
                time.sleep(moments.uniform(0, 2))
            else:
                runs.wait_until(lambda: log.exists() and log.stat().st_mtime > began)  # noqa: B023
                time.sleep(moments.uniform(0, 6 * step_s))
            workers = psutil.Process(process.pid).children(recursive=True)
            assert workers or kill % 5 == 0
            assert process.poll() is None, process.stderr.read()
            process.kill()
        runs.wait_until(lambda: not any(map(runs.is_running, workers)), 10)  # noqa: B023

    assert 10 < store.newest_step(tmp_path / "run") < 90
    with runs.spawn(command) as process:
        assert process.communicate() and process.returncode == 0
    assert comparable(tmp_path) == comparable(tmp_path / "whole")
    assert logged_steps(tmp_path, "eval") == list(range(0, 91, 3))
    assert result(tmp_path, "run/best") == result(tmp_path / "whole", "run/best")
    assert not list(tmp_path.rglob("*partial"))
