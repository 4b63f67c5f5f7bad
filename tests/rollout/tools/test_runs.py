"""Whole runs with tools, on a tiny model."""

import pytest

from pmetal.errors import InputError
from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser
from tests import tiny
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
        {"async_rewards": True},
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
    from pmetal.engine.model_runner import ModelRunner

    prefilled, prefill = [], ModelRunner.prefill

    def counting(self, chunks):
        prefilled.extend(count for _, count in chunks)
        return prefill(self, chunks)

    monkeypatch.setattr(ModelRunner, "prefill", counting)
    runs.start(tmp_path, **dice | more | {"max_steps": 1, "prompts_per_step": 1})
    calls = 4 * runs.lines(tmp_path, "step")[0]["tools/call_frequency"]
    prompt = len(runs.lines(tmp_path, name="completions.jsonl")[0]["prompt"])
    assert calls and sum(prefilled) < prompt + 60 * calls  # a result adds 55 tokens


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
