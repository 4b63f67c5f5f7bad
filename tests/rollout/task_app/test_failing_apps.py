import asyncio
import json
import time
from collections import Counter

import pytest
from aiohttp import web

from pmetal.engine.engine import Engine
from pmetal.rollout.task_app import client
from pmetal.server.http_thread import bind
from tests.rollout.task_app.apps import HELLO, KEY, App, completions, lines, one_turn, train
from tests.training import runs


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.01)


def texts(folder):
    return [row["completion"] for row in completions(folder)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with App() as app:
        train(app.url, folder := tmp_path_factory.mktemp("undisturbed"))
    return texts(folder)


@pytest.mark.parametrize(("key", "words"), [("wrong-key", "is not its key"), (None, "is not set")])
def test_the_key_is_checked_before_the_model_and_never_shown(tmp_path, key, words):
    with App() as app:
        result = train(app.url, tmp_path, key=key, model="/no/model")
    assert result.exit_code == 2 and f"ENVIRONMENT_API_KEY {words}" in result.stderr
    assert KEY[:6] not in result.output and "wrong-key" not in result.output


def test_an_app_that_never_answers_is_refused_before_the_model(tmp_path):
    with bind("127.0.0.1", 0, "") as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        result = train(url, tmp_path, model="/no/model", task_timeout=0.1)
    assert result.exit_code == 2 and "did not answer /health" in result.stderr


def test_each_kind_of_failure_is_tried_again_if_that_may_help_then_left_out_and_counted(tmp_path):
    faults = [  # what the app answers, the tries that it gets, and what the log says
        (lambda: web.Response(status=500, text=KEY), 3, "status 500"),
        (lambda: web.Response(text=f"<html>{KEY}"), 3, "not a JSON object"),
        (lambda: web.json_response({"metrics": {"mean_return": KEY}}), 3, "no finite reward"),
        (lambda: float("nan"), 3, "no finite reward"),
        (lambda: web.Response(status=422), 1, "status 422"),
        (lambda: web.Response(status=307, headers={"Location": "/rollout"}), 1, "status 307"),
        (lambda: web.json_response({"aborted": True, "metrics": {"mean_return": 0}}), 1, "aborted"),
        ("mute", 3, "without a reply from the policy"),
        ("long", 1, "--max-seq-len"),
    ]

    async def play(order, ask):
        if (seed := order["env"]["seed"]) >= len(faults):
            await ask(HELLO)
            return web.json_response({"metrics": {"episode_returns": [2, 4]}})
        fault = faults[seed][0]
        if fault == "mute":
            return 0.0
        await ask(HELLO * (300 if fault == "long" else 1))
        return fault()

    count = len(faults) + 1
    with App(play) as app:
        result = train(
            *(app.url, tmp_path),
            **{"task_seeds": f"0:{count}", "prompts_per_step": count, "max_steps": 1},
            task_retries=2,
        )
    [step], rows = lines(tmp_path), completions(tmp_path)
    assert result.exit_code == 0
    assert (step["reward"], step["rewards/task/failures"]) == (3, 2 * len(faults))
    failed = [row for row in rows if row["failures"]]
    assert all(row["reward"] is None and row["advantage"] is None for row in failed)
    tries = Counter(order["env"]["seed"] for order in app.orders)
    reasons = dict(row["failures"]["task"].split(": ", 1) for row in failed)
    for seed, (_, expected, words) in enumerate(faults):
        assert tries[seed] == 2 * expected and words in reasons[f"seed {seed}"]
    assert KEY[:6] not in result.output + json.dumps(rows)


def test_an_episode_that_hangs_is_left_out_of_its_group(tmp_path):
    async def play(order, ask):
        reward = await one_turn(order, ask)
        return await asyncio.Event().wait() if order is app.orders[0] else reward

    with App(play) as app:
        train(app.url, tmp_path, max_steps=1, num_generations=3, task_retries=0, task_timeout=1)
    [failed] = [row for row in completions(tmp_path) if row["reward"] is None]
    assert "--task-timeout" in failed["failures"]["task"] and lines(tmp_path)[0]["grad_norm"] > 0


def test_a_group_that_is_scored_again_on_resume_still_has_the_apps_messages(tmp_path, monkeypatch):
    prompts = []

    async def noting(group, step):
        prompts.append(group.problem.prompt)
        return [0] * len(group.completions)

    async def first_of_each_seed_fails(order, ask):
        reward = await one_turn(order, ask)
        first = next(other for other in app.orders if other["env"] == order["env"])
        return web.Response(status=422) if order is first else reward

    runs.use_reward(monkeypatch, noting)
    settings = {"reward": runs.TOY + "low_ids", "num_generations": 3, "task_seeds": "0:100"}
    with App(first_of_each_seed_fails) as app:
        train(app.url, tmp_path, "--async-rewards", max_steps=1, **settings)
        train(app.url, tmp_path, "--resume", max_steps=2, **settings)
    assert prompts == [HELLO] * (4 + 2 + 2)


def test_a_retry_samples_what_the_first_try_did(tmp_path, undisturbed):
    tries = Counter()

    async def flaky(order, ask):
        reward = await one_turn(order, ask)
        tries[order["env"]["seed"]] += 1
        return web.Response(status=503) if tries[order["env"]["seed"]] <= 2 else reward

    with App(flaky) as app:
        train(app.url, tmp_path)
    assert texts(tmp_path) == undisturbed and len(app.orders) == 16


def test_time_spent_sampling_is_not_held_against_the_app(tmp_path, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: time.sleep(0.25) or step(engine))
    with App() as app:
        train(app.url, tmp_path, max_steps=1, task_timeout=0.8, task_retries=0)
    assert lines(tmp_path)[0]["rewards/task/failures"] == 0


def dying(app, at, then=None):
    async def go_down():
        await app.die()
        if then:
            await asyncio.sleep(0.3)
            await then()

    async def play(order, ask):
        if len(app.orders) == at:
            app.death = asyncio.create_task(go_down())
            await asyncio.Event().wait()
        return await one_turn(order, ask)

    return play


def test_an_app_that_restarts_costs_no_episode(tmp_path, undisturbed):
    with App() as app:
        app.play = dying(app, at=6, then=app.revive)
        result = train(app.url, tmp_path, task_retries=1)
    assert "Waiting for it" in result.stderr and texts(tmp_path) == undisturbed


def test_an_app_that_stays_down_ends_the_run_with_a_checkpoint(tmp_path, undisturbed):
    with App() as app:
        app.play = dying(app, at=6)
        result = train(app.url, tmp_path, task_timeout=1)
        assert result.exit_code == 1 and "has been down" in result.stderr
        assert "Step 1 is saved" in result.stderr and len(lines(tmp_path)) == 1
        assert not json.loads((tmp_path / "summary.json").read_text())["ok"]
    with App() as again:
        assert train(again.url, tmp_path, "--resume").exit_code == 0
    assert texts(tmp_path) == undisturbed and len(again.orders) == 4


@pytest.mark.parametrize(("good", "saved"), [(0, 1), (4, 3)])
def test_a_healthy_app_whose_every_episode_fails_ends_the_run(tmp_path, good, saved):
    async def play(order, ask):
        is_good = len(app.orders) <= good
        return await one_turn(order, ask) if is_good else web.Response(status=500)

    with App(play) as app:
        result = train(app.url, tmp_path, max_steps=50, task_retries=0)
    assert result.exit_code == 1 and "status 500" in result.stderr.splitlines()[-1]
    assert f"Step {saved} is saved" in result.stderr
