import json
import shutil
import signal
from types import SimpleNamespace

import mlx.core as mx
import psutil
import pytest

from tests.distributed.on_ranks import (
    finish,
    finish_runs,
    launch,
    outcome,
    output,
    recorded_gradients,
    take_runs,
)
from tests.naive import relative_error
from tests.training import runs
from tests.training.runs import TOY, logged_steps

SMALL = {"max_steps": 2, "learning_rate": 1e-3, "max_completion_length": 3}
SAME_AS_ONE_RANK = {
    "odd": {"beta": 0.1, "lora_dropout": 0.1},
    "dapo": {"dapo": True, "max_steps": 1},
    "async": {"dapo": True, "async_rewards": True},
    # Of each update's one completion, the second rank gets all and the first gets none.
    "idle": {"prompts_per_step": 1, "num_generations": 2, "updates_per_step": 2}
    | {"reward": TOY + "first"},
    "train": {"command": "train"},
}


def plan(folder, name, *others, command="grpo", **given):
    """`others` are the changes for the ranks after the first."""
    first = runs.settings_for(folder, command, **SMALL | {"output": f"{name}/run"} | given)
    return {name: [command, first, *(first | changes for changes in others)]}


def weights(folder):
    return mx.load(str(folder / "run/adapters.safetensors"))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    """One launch of two ranks, for all the runs that leave both alive."""
    folder = tmp_path_factory.mktemp("ranks")
    other_rows = runs.write_rows(folder / "other.jsonl", first=1)
    copy = str(shutil.copytree(runs.model(), folder / "copy"))
    plans = {}
    for name, given in SAME_AS_ONE_RANK.items():
        plans |= plan(folder, name, {"model": copy, "max_memory": 1.5}, **given)
    plans |= plan(folder, "partial", partial_rollouts=True, max_steps=4, checkpoint_every=1)
    plans |= plan(folder, "missing", {"dataset": "absent.jsonl"})
    plans |= plan(folder, "taken", output="odd/run")
    plans |= plan(folder, "rows", {"dataset": other_rows}, command="train")
    plans |= plan(folder, "model", {"model": str(runs.model(seed=1))}, command="train")
    plans |= plan(folder, "rate", {"learning_rate": 0.5})
    for sign in ("+", "-"):
        (folder / sign).mkdir()
        (folder / sign / "own.py").write_text(f"def r(completions, **_): return [{sign}1] * 4")
    plans |= plan(
        folder, "reward", {"reward": f"{folder}/-/own.py:r"}, reward=f"{folder}/+/own.py:r"
    )
    plans |= plan(folder, "timeout", {"timeout": 1e-9}, command="train")
    plans |= plan(folder, "broken", reward=TOY + "broken", async_rewards=True, max_steps=9)
    finish_runs(folder, 2, plans)
    return SimpleNamespace(folder=folder, first=folder / "rank-0", second=folder / "rank-1")


@pytest.mark.parametrize("name", SAME_AS_ONE_RANK)
def test_two_ranks_give_one_ranks_gradients(two, tmp_path, monkeypatch, name):
    given = SAME_AS_ONE_RANK[name]
    runs.use_reward(monkeypatch, runs.first if name == "idle" else runs.low_ids)
    with recorded_gradients() as expected:
        runs.start(tmp_path, **SMALL | given)

    assert outcome(two.folder, 0, name)["ranks"] == 2
    assert len(expected) == len(list(two.first.glob(f"{name}-*"))) >= 2
    for number, gradients in enumerate(expected):
        first, second = (
            mx.load(f"{f}/{name}-{number}.safetensors") for f in (two.first, two.second)
        )
        assert relative_error(first, gradients) < 1e-4
        assert relative_error(first, second) == 0

    for ours, one in zip(
        *(runs.lines(f, "step") for f in (two.first / name, tmp_path)), strict=True
    ):
        for metric in ("reward", "num_tokens", "epoch", "loss", "entropy", "grad_norm"):
            assert ours.get(metric, 0) == pytest.approx(one.get(metric, 0), rel=1e-4, abs=1e-6)


def test_only_the_first_rank_has_a_folder(two):
    assert not [path for path in two.second.iterdir() if path.is_dir()]
    assert {path.name for path in two.first.iterdir() if path.is_dir()} == {
        *SAME_AS_ONE_RANK,
        *("timeout", "partial", "broken"),
    }
    assert runs.summary(two.first / "odd")["ok"] is True


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "absent.jsonl"),
        ("taken", "already holds a run"),
        ("rows", "differ in the dataset's content"),
        ("model", "differ in the model's files"),
        ("reward", "differ in the content of own.py"),
        ("rate", "differ in --learning-rate: 0.001 on rank 0, 0.5 on rank 1"),
    ],
)
def test_a_refusal_on_any_rank_ends_all_with_its_message(two, name, message):
    for rank in range(2):
        ended = outcome(two.folder, rank, name)
        assert ended["status"] == 2 and message in ended["error"]
    assert outcome(two.folder, 0, "missing")["error"].startswith("Rank 1: ")


def test_a_failure_of_all_ranks_saves_the_last_step_with_its_buffer(two):
    assert "Step 2 is saved" in outcome(two.folder, 0, "broken")["error"]
    assert "Reward broken failed" in outcome(two.folder, 1, "broken")["error"]
    assert runs.summary(two.first / "broken")["ok"] is False


def test_a_stop_on_one_rank_stops_all(two):
    assert [outcome(two.folder, rank, "timeout")["stopped"] for rank in range(2)] == [
        "--timeout"
    ] * 2


def test_partial_rollouts_train_on_each_draw_once(two):
    assert outcome(two.folder, 1, "partial")["ok"]
    samples = runs.lines(two.first / "partial", name="completions.jsonl")
    assert [(s["step"], s["group"]) for s in samples[::4]] == [(n // 3 + 1, n) for n in range(12)]


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    runs.start(tmp_path / "warm", "train", max_steps=1)
    given = SMALL | {"dapo": True, "async_rewards": True, "beta": 0.1, "eval_every": 2}
    given |= {"adapter": str(tmp_path / "warm/run")}
    given |= {"eval_dataset": runs.write_rows(tmp_path / "held.jsonl", 5, first=50)}
    runs.start(tmp_path / "whole", **given | {"max_steps": 4})
    parts = tmp_path / "rank-0"
    runs.start(parts, **given | {"max_steps": 1})
    shutil.rmtree(tmp_path / "warm")

    for size, steps in ((3, 2), (2, 3)):
        flags = runs.flags(parts, **given | {"max_steps": steps, "output": "run", "resume": True})
        out, errors = finish(launch(tmp_path, size, ["-m", "pmetal", *flags, "--json"]))
        assert json.loads(out or "null") == runs.summary(parts), errors
        assert (runs.summary(parts)["ranks"], runs.summary(parts)["ok"]) == (size, True)
    runs.resume(parts, max_steps=4)

    assert logged_steps(parts) == [1, 2, 3, 4]
    assert relative_error(weights(parts), weights(tmp_path / "whole")) < 1e-4
    assert (
        runs.lines(parts, "eval")[-1]["eval/reward"]
        == (runs.lines(tmp_path / "whole", "eval")[-1]["eval/reward"])
    )


@pytest.mark.slow
def test_the_launcher_with_one_host_is_one_rank(tmp_path):
    flags = runs.flags(tmp_path, "train", max_steps=1)
    out, errors = finish(launch(tmp_path, 1, ["-m", "pmetal", *flags, "--json"]))
    assert json.loads(out or "{}").get("ranks") == 1, errors


@pytest.mark.slow
def test_a_slow_rank_is_waited_for(tmp_path):
    (tmp_path / "rank-1").mkdir()
    (tmp_path / "rank-1/pace").write_text("14")
    plans = plan(tmp_path, "slow", reward=TOY + "paced", max_steps=1)
    finish_runs(tmp_path, 2, plans, silence_s=8)
    assert outcome(tmp_path, 0, "slow")["ok"]
    assert runs.lines(tmp_path / "rank-0/slow", "step")[0]["time/reward_wait_s"] > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "victim", "name", "async_rewards"),
    [(2, 1, "SIGKILL", False), (3, 2, "SIGSTOP", True), (2, 0, "SIGKILL", False)],
)
def test_a_lost_rank_ends_the_others_and_the_run_resumes(
    tmp_path, size, victim, name, async_rewards
):
    given = {"reward": TOY + "paced", "max_steps": 999, "async_rewards": async_rewards}
    plans = plan(tmp_path, "lost", checkpoint_every=2, **given)
    folder = tmp_path / "rank-0/lost"
    with take_runs(tmp_path, size, plans, silence_s=10) as launcher:
        runs.wait_until(lambda: launcher.poll() is not None or len(logged_steps(folder)) >= 3)
        assert launcher.poll() is None, output(launcher)
        ranks = [psutil.Process(int((tmp_path / f"rank-{n}/pid").read_text())) for n in range(size)]
        lost = ranks.pop(victim)
        others = [process for rank in ranks for process in (rank, *rank.children(recursive=True))]
        lost.send_signal(getattr(signal, name))
        runs.wait_until(lambda: not any(map(runs.is_running, others)), 10 + 20)
        if runs.is_running(lost):
            lost.kill()
        _, errors = output(launcher)

    assert runs.summary(folder)["ok"] is False
    assert "Traceback" not in errors
    saved = int(runs.checkpoints(folder)[-1].removeprefix("step-"))
    if victim:
        assert f"Step {saved} is saved" in outcome(tmp_path, 0, "lost")["error"]
        assert "nother rank" in runs.summary(folder)["error"]
        assert async_rewards or saved == logged_steps(folder)[-1]
    given |= {"reward": TOY + "low_ids", "max_steps": saved + 1}
    assert runs.resume(folder, **given)["ok"]
    runs.start(tmp_path / "whole", **SMALL | given)
    assert logged_steps(folder) == list(range(1, saved + 2))
    assert relative_error(weights(folder), weights(tmp_path / "whole")) < 1e-4
