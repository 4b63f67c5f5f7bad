"""Whole runs with tools, on a tiny model."""

import json
import shlex
import tomllib
from collections import Counter

import pytest

import pmetal
from pmetal.commands.planning import describe_workload
from pmetal.config.commands import GrpoSettings
from pmetal.engine.model_runner import ModelRunner
from pmetal.errors import InputError
from pmetal.memory.costs import BatchShape
from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser
from tests import tiny
from tests.distributed.on_ranks import finish_runs, outcome
from tests.rollout.tools import sample_tools
from tests.training import runs

FILE = sample_tools.__file__
DICE = {
    "dataset": None,
    "chat_template": None,
    "environment": f"{FILE}:Dice",
    "reward": f"{FILE}:total",
    "max_completion_length": 200,
    "max_seq_len": 400,
    "max_turns": 3,
    "prompts_per_step": 2,
    "max_steps": 2,
    "tool_workers": 2,
    "tool_wait": 30,
}


@pytest.fixture
def dice(monkeypatch, on_cpu):
    """A random model never writes a call, so here two in three of its short turns count as one."""

    def split(self, text, truncated=False):
        return text, [ParsedToolCall("roll", {})] * bool(sum(text.encode()) % 3)

    monkeypatch.setattr(ToolCallParser, "split", split)
    model = tiny.checkpoint("qwen2", num_hidden_layers=1, eos_token_id=[*range(128, 180), 259])
    return DICE | {"model": str(model)}


def untimed(folder):
    timed = ("time", "tokens_per_s", "memory/", "_s")
    lines = runs.lines(folder, "step")
    return [{k: v for k, v in x.items() if not any(t in k for t in timed)} for x in lines]


@pytest.mark.parametrize(
    "more",
    [
        {"async_rewards": True, "max_completion_length": 100},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"dapo": True, "max_concurrent_rollouts": 4}, marks=pytest.mark.slow),
        pytest.param({"dapo": True, "async_rewards": True}, marks=pytest.mark.slow),
        pytest.param({"grpo_kv_bits": 4, "eval_every": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_resumes_exactly_whatever_the_tools_timing(tmp_path, dice, more):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert runs.start(whole, **dice | more)["ok"]
    runs.start(parts, **dice | more | {"max_steps": 1})
    runs.resume(parts, max_steps=2)
    assert runs.result(parts) == runs.result(whole)
    assert untimed(parts) == untimed(whole)
    first = runs.lines(whole, "step")[0]
    assert first["tools/call_frequency"] > 0.5 and first["tools/failure_frequency"] == 0
    assert first["grad_norm"] > 0
    assert "grpo_kv_bits" in more or first["sampling/logp_diff_mean"] < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"speculative": True}, {"train_mode": "full"}], ids=str)
def test_a_turns_kv_is_kept(tmp_path, dice, monkeypatch, more):
    prefilled, prefill = [], ModelRunner.prefill

    def counting(self, chunks):
        prefilled.extend(count for _, count in chunks)
        return prefill(self, chunks)

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    runs.start(tmp_path, **dice | more | {"max_steps": 1, "prompts_per_step": 1})
    calls = 4 * runs.lines(tmp_path, "step")[0]["tools/call_frequency"]
    prompt = len(runs.lines(tmp_path, name="completions.jsonl")[0]["prompt"])
    assert calls and sum(prefilled) < prompt + 60 * calls  # a result adds 55 tokens


@pytest.mark.slow
def test_the_lookup_example_runs_from_warm_start_to_evaluation(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(runs.ROOT)
    small = {"model": tiny.checkpoint("llama", num_hidden_layers=1), "max_steps": 1}
    warm, run = tmp_path / "warm", tmp_path / "run"
    pmetal.train(config="examples/lookup-warm.toml", output=warm, **small)
    rows = "datasets/lookup_test.jsonl:[:2]"
    pmetal.grpo(config="examples/lookup.toml", adapter=warm, output=run, eval_dataset=rows, **small)
    assert "trained with tools" not in caplog.text
    records = [json.loads((folder / "training.json").read_text()) for folder in (warm, run)]
    assert records[0]["tools"] == records[1]["tools"] != []
    described = json.dumps(records[0]["tools"][0]["function"])
    assert described in runs.lines(tmp_path, name="completions.jsonl")[0]["prompt"]

    with pytest.raises(InputError, match="never takes code") as refusal:
        pmetal.evaluate(adapter=run, dataset=rows)
    flag, path, *_ = shlex.split(str(refusal.value).partition("add: ")[2])
    assert (flag, [path]) == ("--tools", tomllib.loads((run / "config.toml").read_text())["tools"])
    assert pmetal.evaluate(adapter=run, dataset=rows, tools=path)["problems"] == 2
    assert pmetal.evaluate(adapter=run, dataset=rows, tools="none")["ok"]
    assert "trained with tools (lookup) that these prompts do not offer" in caplog.text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"vlm": True}, "--vlm"),
        ({"chat_template": "none"}, "--chat-template none"),
        ({"partial_rollouts": True}, "--partial-rollouts"),
        ({"task_url": "http://127.0.0.1:9"}, "--task-url"),
        ({"max_steps": None}, "only --max-steps can end"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_at_the_start(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        runs.start(tmp_path, **DICE | more)


def test_the_plan_gives_each_episode_room_for_a_prompt_of_its_whole_length():
    batch, model = BatchShape(100, 50, group_size=4, groups=2), runs.model()
    settings = GrpoSettings(model=str(model), dataset="rows.jsonl", tools=[FILE])
    workload = describe_workload(model, settings, batch, None)
    assert workload.rollout.batch == BatchShape(150, 50, group_size=1, groups=8)
    assert workload.update.batch == batch and workload.is_multi_turn


@pytest.mark.slow
def test_two_ranks_each_run_their_own_environments(tmp_path):
    given = DICE | {"max_completion_length": 4, "async_rewards": True, "tool_workers": 1}
    finish_runs(tmp_path, 2, {"dice": ["grpo", runs.settings_for(tmp_path, **given)]})
    assert outcome(tmp_path, 1, "dice")["ok"] and runs.summary(tmp_path)["ranks"] == 2
    assert [line["rewards/total/mean"] for line in runs.lines(tmp_path, "step")] == [0, 0]


def test_a_group_in_two_halves_plays_the_same_episodes(tmp_path, dice):
    given = dice | {"max_steps": 1, "num_generations": 8, "max_completion_length": 100}
    played = []
    for name in ("whole", "halves"):
        runs.start(tmp_path / name, **given, curriculum=name == "halves")
        lines = runs.lines(tmp_path / name, name="completions.jsonl")
        played.append([(x["completion"], x["reward"]) for x in lines])
    whole, halves = played
    assert len(halves) > len(whole) / 2 and not Counter(halves) - Counter(whole)
