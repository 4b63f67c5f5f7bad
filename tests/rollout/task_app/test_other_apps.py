"""Tests task apps that run as separate processes: the examples, and one built with synth-ai."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.programs import UV
from tests.rollout.task_app.apps import KEY, lines, train
from tests.server.scripted import scripted_server

EXAMPLES = Path(__file__).parents[3] / "examples"


@contextlib.contextmanager
def started(*command, home=None):
    """Starts an app with a bare environment, so that no variable turns synth-ai's telemetry on."""
    environment = {"ENVIRONMENT_API_KEY": KEY} | ({"HOME": str(home)} if home else {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, cwd=home) as app:
        try:
            yield app.stdout.readline().decode().strip()
        finally:
            app.kill()


def reward_of(url, script, turns):
    with scripted_server(script) as (client, _):
        policy = {"config": {"inference_url": str(client.base_url).removesuffix("/v1/")}}
        order = {
            "run_id": "",
            "ops": ["agent", "env"] * turns,
            "env": {"seed": 1},
            "policy": policy,
        }
        answer = httpx.post(f"{url}/rollout", json=order, headers={"X-API-Key": KEY})
    return answer.json()["metrics"]["mean_return"]


def test_the_maths_app_rewards_the_sum_and_trains_with_its_config(tmp_path):
    def add(request, error=0):
        a, b = map(int, re.findall(r"\d+", request.prompt.text))
        return f"{a} + {b} = {a + b + error}."

    with started(sys.executable, EXAMPLES / "math_app.py", "--port", "0") as url:
        assert (reward_of(url, add, 1), reward_of(url, lambda r: add(r, 1), 1)) == (1, 0)
        assert train(url, tmp_path, key="wrong").exit_code == 2
        config = EXAMPLES / "gspo_task.toml"
        result = train(url, tmp_path, config=config, max_steps=1, task_eval_seeds="9:11")
    assert json.loads(result.stdout)["method"] == "gspo"
    assert lines(tmp_path)[0]["rewards/task/failures"] == 0


def test_the_calculator_app_rewards_a_policy_that_uses_it():
    def calculate(request):
        a, b, c = re.search(r"(\d+) \* (\d+) \+ (\d+)", request.prompt.text).groups()
        results = re.findall(r"<tool_response>\n(.*)", request.prompt.text)
        plan = [("divide", a, b), ("multiply", a, b), ("add", results and results[-1], c)]
        if len(results) == len(plan):
            return f"It is {results[-1]}."
        arguments = dict(zip(("operation", "a", "b"), plan[len(results)], strict=True))
        return (
            f"<tool_call>{json.dumps({'name': 'calculator', 'arguments': arguments})}</tool_call>"
        )

    with started(sys.executable, EXAMPLES / "calculator_app.py", "--port", "0") as url:
        assert (reward_of(url, calculate, 4), reward_of(url, calculate, 3)) == (1, 0)


@pytest.mark.slow
def test_an_app_built_with_synth_ai_trains_unchanged(tmp_path):
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, tmp_path / "env"], check=True)
    packages = ["synth-ai==0.4.1", "mcp<2"]  # it cannot be imported beside a later mcp
    subprocess.run([UV, "pip", "install", "-q", "-p", python, *packages], check=True)
    with started(python, Path(__file__).with_name("synth_app.py"), home=tmp_path) as url:
        refused = train(url, tmp_path / "run", key="wrong")
        settings = {"max_steps": 10, "num_generations": 8, "learning_rate": 3e-3}
        result = train(url, tmp_path / "run", task_eval_seeds="4:36", **settings)
    assert refused.exit_code == 2 and KEY[:6] not in refused.output
    assert result.exit_code == 0
    assert not any(step["rewards/task/failures"] for step in lines(tmp_path / "run"))
    before, after = (line["eval/reward"] for line in lines(tmp_path / "run", "eval"))
    assert after > before + 0.2
