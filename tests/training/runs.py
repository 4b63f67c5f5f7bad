"""Whole runs on a tiny model, with a toy reward that needs no worker process."""

import json
import signal
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from pmetal.commands import grpo, train
from pmetal.commands.inheriting import inherit
from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.config.resolve import resolve
from pmetal.config.sections import flag
from pmetal.rewards import choice
from pmetal.rewards.reward import Reward, Verdict
from tests import tiny

ROOT = Path(__file__).parents[2]
TOY = f"{Path(__file__).with_name('toy_rewards.py')}:"
PMETAL = [sys.executable, "-m", "pmetal"]


class InProcess(Reward):
    """Stands in for a user's function, with `score(group, step)` run on the scorer's loop."""

    def __init__(self, score):
        self._score = score

    async def score(self, group, progress):
        values = await self._score(group, progress.step)
        return [v if isinstance(v, Verdict) else Verdict(float(v)) for v in values]


async def low_ids(group, step):
    """Ties in about a third of the groups, as `toy_rewards.low_ids` does."""
    return [completion.ids[0] < 72 for completion in group.completions]


async def first(group, step):
    return [n == 0 for n in range(len(group.completions))]


async def broken(group, step):
    return [Verdict(failure="on purpose")] * len(group.completions)


def use_reward(monkeypatch, score=low_ids):
    monkeypatch.setattr(choice, "UserFunction", lambda *arguments: InProcess(score))


def model(seed=0):
    return tiny.checkpoint(seed=seed, num_hidden_layers=1, intermediate_size=64)


def write_rows(path, count=7, first=0):
    rows = [{"problem": f"{n}+{n}", "solution": str(2 * n)} for n in range(first, first + count)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def settings_for(folder, command="grpo", **given):
    """Flags by name, for a run whose rows and folder lie in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = folder / "rows.jsonl"
    settings = {
        "model": str(model()),
        "dataset": str(rows) if rows.exists() else write_rows(rows),
        "output": str(folder / "run"),
        "chat_template": "none",
        "prompts_per_step": 3,
        "max_completion_length": 4,
        "max_steps": 4,
        "lora_r": 2,
        "learning_rate": 1e-2,
    }
    if command == "grpo":
        settings |= {"num_generations": 4, "reward": TOY + "low_ids"}
    return {name: value for name, value in (settings | given).items() if value is not None}


def start(folder, command="grpo", **given):
    return run_with(command, settings_for(folder, command, **given))


def resume(folder, command="grpo", **given):
    """As the command that a stopped run prints."""
    return run_with(command, {"resume": True, "output": str(folder / "run"), **given})


def run_with(command, given, config=None):
    kind, module = {"grpo": (GrpoSettings, grpo), "train": (TrainSettings, train)}[command]
    return module.run(resolve(kind, given, config, inherit))


def flags(folder, command="grpo", **given):
    pairs = settings_for(folder, command, **given).items()
    words = ([flag(name)] if value is True else [flag(name), str(value)] for name, value in pairs)
    return [command, *(word for pair in words for word in pair)]


def spawn(arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*PMETAL, *arguments], **(pipes | options))


def lines(folder, event=None, name="metrics.jsonl"):
    path = folder / "run" / name
    whole = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, whole) if line.get("event") == event]


def logged_steps(folder, event="step"):
    return [line["step"] for line in lines(folder, event)]


def summary(folder):
    return json.loads((folder / "run/summary.json").read_text())


def config(folder):
    return tomllib.loads((folder / "run/config.toml").read_text())


def result(folder, place="run"):
    """The trained weights, in a form that compares bit for bit."""
    (path,) = (folder / place).glob("*.safetensors")
    return {name: tensor.tobytes() for name, tensor in load_file(path).items()}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "run/checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def send(name):
    """A signal to this process's main thread, from any thread."""
    signal.pthread_kill(threading.main_thread().ident, getattr(signal, name))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
