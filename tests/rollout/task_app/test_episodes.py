"""Tests training against task apps that work correctly."""

import json

import aiohttp
import mlx.core as mx
import pytest

from pmetal.commands.loading import ModelFiles
from pmetal.engine.engine import Engine
from pmetal.models.pack import Tree
from pmetal.training.recorder import Recorder
from tests.rollout.task_app.apps import HELLO, KEY, App, completions, lines, one_turn, train
from tests.tiny import checkpoint

MODES = ("rl", "eval")


async def three_turns(order, ask):
    messages = list(HELLO)
    for _ in range(3):
        messages += [await ask(messages), {"role": "user", "content": "And? " * 8}]
    return sum(messages[-2]["content"].encode()) % 7


@pytest.fixture
def groups(monkeypatch):
    """Collects the groups that are trained on."""
    seen, record = [], Recorder.record

    def watched(self, data, update):
        seen.extend(data.groups)
        record(self, data, update)

    monkeypatch.setattr(Recorder, "record", watched)
    return seen


def test_the_app_is_asked_by_the_contract_and_evaluated_on_other_seeds(tmp_path):
    with App(ending="") as app:
        result = train(
            *(app.url, tmp_path),
            **{"task_env": "sums", "task_seeds": "10:14", "eval_every": 5, "max_turns": 2},
            **{"max_concurrent_rollouts": 3, "task_eval_seeds": "20:23"},
        )
    assert json.loads(result.stdout)["ok"] and 1 < app.most_at_once <= 3
    seeds = {mode: [o["env"]["seed"] for o in app.orders if o["mode"] == mode] for mode in MODES}
    assert sorted(seeds["rl"]) == sorted([10, 11, 12, 13] * 2)
    assert sorted(seeds["eval"]) == sorted([20, 21, 22] * 2)
    assert [line["step"] for line in lines(tmp_path, "eval")] == [0, 2]
    assert (tmp_path / "best" / "adapters.safetensors").is_file()

    order = app.orders[0]
    assert (order["ops"], order["env"]["env_name"]) == (["agent", "env"] * 2, "sums")
    tokens = {o["policy"]["config"]["inference_url"].rpartition("/")[2] for o in app.orders}
    assert len(tokens) == len(app.orders) and min(map(len, tokens)) >= 32
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for secret in (KEY[:6], *tokens):
        assert not any(secret.encode() in text for text in (*files, result.output.encode()))


@pytest.mark.parametrize(("family", "shares"), [("qwen2", True), ("qwen3", False)])
def test_each_turn_is_trained_in_the_context_that_it_was_sampled_in(
    tmp_path, groups, family, shares
):
    """Qwen3's template takes the empty thinking block out of earlier turns."""
    with App(three_turns) as app:
        train(app.url, tmp_path, model=checkpoint(family), max_steps=1, temperature=0.8)
    [step] = lines(tmp_path)
    assert step["sampling/logp_diff_mean"] < 1e-4 and step["grad_norm"] > 0
    episodes = [(group, c) for group in groups for c in group.completions]
    assert step["completions/max_length"] == 3 * 4
    for _, completion in episodes:
        assert [m["role"] for m in completion.transcript] == ["user", "assistant"] * 3
    assert [len(Tree.of(g, c.turns).branches) for g, c in episodes] == [1 if shares else 3] * 4
    assert len({turn.ids for _, c in episodes for turn in c.turns}) == 3 * 4


def test_history_is_not_read_again(tmp_path, groups, monkeypatch):
    counts, metrics = [], Engine.metrics
    monkeypatch.setattr(Engine, "metrics", lambda self: counts.append(self.counts) or metrics(self))
    with App(three_turns) as app:
        train(app.url, tmp_path, max_steps=1)
    last_turns = [c.turns[-1] for group in groups for c in group.completions]
    assert counts[0].positions <= sum(len(t.context + t.ids) for t in last_turns)


def test_samples_depend_on_neither_timing_nor_the_apps_settings_nor_a_resume(tmp_path):
    async def meddling(order, ask):
        async def ask_greedily(messages):
            return await ask(messages, temperature=0, max_completion_tokens=1, tool_choice="auto")

        return await one_turn(order, ask_greedily)

    with App() as app, App(meddling) as moved:
        train(app.url, tmp_path / "a", "--async-rewards", max_steps=3)
        train(app.url, tmp_path / "b", "--async-rewards", max_steps=1, max_concurrent_rollouts=1)
        train(moved.url, tmp_path / "b", "--resume", max_steps=3)
    ours, theirs = ([row["completion"] for row in completions(tmp_path / n)] for n in "ab")
    assert ours == theirs and len(set(ours)) == 12
    a, b = (mx.load(str(tmp_path / name / "adapters.safetensors")) for name in "ab")
    assert all(mx.allclose(a[name], b[name], atol=1e-4) for name in a)


def test_only_a_live_token_is_answered_and_only_for_max_turns(tmp_path):
    statuses, ended = [], []

    async def post(url):
        async with aiohttp.request("POST", url, json={"messages": HELLO}) as response:
            return response.status

    async def greedy(order, ask):
        url = order["policy"]["config"]["inference_url"]
        statuses.append([await post(u) for u in (url + "x", *ended[-1:], url, url, url)])
        ended.append(url)
        return 1.0

    with App(greedy) as app:
        train(app.url, tmp_path, max_steps=1, max_turns=2, max_concurrent_rollouts=1)
    assert statuses == [[404, 200, 200, 400]] + [[404, 404, 200, 200, 400]] * 3


def test_the_callback_server_refuses_outsized_requests_and_the_episode_goes_on(tmp_path):
    call = {"function": {"name": "f", "arguments": "[" * 900 + "]" * 900}}
    deep = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    statuses = []

    async def play(order, ask):
        url = order["policy"]["config"]["inference_url"]
        for messages in (deep, [{"role": "user", "content": "word " * 100_000}], HELLO * 9000):
            async with aiohttp.request("POST", url, json={"messages": messages}) as response:
                statuses.append(response.status)
        return await one_turn(order, ask)

    with App(play) as app:
        train(app.url, tmp_path, max_steps=1, prompts_per_step=1)
    assert statuses == [400] * 6 and lines(tmp_path)[0]["rewards/task/failures"] == 0


def test_a_stop_string_ends_the_turn_at_its_token(tmp_path, groups):
    async def stopping(order, ask):
        return len((await ask(HELLO, stop=list("abcdefghijklmnop")))["content"])

    with App(stopping) as app:
        train(app.url, tmp_path, max_steps=1, max_completion_length=32)
    letters = [[chr(t) in "abcdefghijklmnop" for t in c.ids] for g in groups for c in g.completions]
    assert any(marks[-1] for marks in letters) and not any(any(m[:-1]) for m in letters)


def test_a_dry_run_shows_the_apps_first_prompt_and_loads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load", lambda *_, **__: pytest.fail("it loaded the weights"))
    with App(three_turns) as app:
        result = train(app.url, tmp_path / "run", "--dry-run")
    preview = json.loads(result.stdout)
    assert preview["prompt"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert preview["problems"] == 4 and not (tmp_path / "run").exists()


def test_a_tiny_policy_learns_what_only_the_environments_reply_tells_it(tmp_path):
    """The first prompt is always the same, so without the reply the best mean reward is 1/2.

    Episodes run one at a time, so that timing cannot change the batches or their rounding.
    """

    async def secret(order, ask):
        is_heads = order["env"]["seed"] % 2 == 0
        hint = {"role": "user", "content": "HHHH" if is_heads else "tttt"}
        messages = [{"role": "user", "content": "?"}]
        messages += [await ask(messages), hint]
        answer = (await ask(messages))["content"]
        return float((answer.isascii() and answer != "") == is_heads)

    template = tmp_path / "short.jinja"
    template.write_text("{% for m in messages %}|{{ m.content }}{% endfor %}")
    with App(secret) as app:
        train(
            *(app.url, tmp_path / "run"),
            **{"algorithm": "gspo", "chat_template": template, "max_completion_length": 1},
            **{"max_steps": 16, "prompts_per_step": 4, "num_generations": 8, "updates_per_step": 1},
            **{"learning_rate": 6e-3, "lr_schedule": "linear", "temperature": 0.35},
            **{"task_seeds": "0:100", "task_eval_seeds": "100:132", "max_concurrent_rollouts": 1},
            **{"max_turns": 2, "model": checkpoint("qwen2", num_hidden_layers=1)},
        )
    before, after = (line["eval/reward"] for line in lines(tmp_path / "run", "eval"))
    assert before < 0.65 and after > 0.9


def test_a_group_in_two_halves_plays_the_same_episodes(tmp_path):
    with App(three_turns) as app:
        for name, flags in (("whole", ()), ("halves", ("--curriculum",))):
            train(app.url, tmp_path / name, *flags, num_generations=8, max_steps=1)
    whole, halves = (
        [line["completion"] for line in completions(tmp_path / name)]
        for name in ("whole", "halves")
    )
    assert halves == whole and len(set(whole)) > 8
