"""Takes one training run with the installed command, and keeps what it measured."""

import hashlib
import json
import shlex
import subprocess
import sys
from dataclasses import asdict, dataclass
from statistics import mean

from benchmarks.learning.tasks import SETS, TASKS
from benchmarks.trainers.job import ROOT


@dataclass(frozen=True)
class Run:
    task: str
    flags: str
    seed: int
    steps: int = 60
    command: str = "grpo"

    @property
    def folder(self):
        return SETS.parent / hashlib.sha256(repr(self).encode()).hexdigest()[:12]


def read_results(path):
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {Run(**line.pop("run")): line for line in lines}


def take(run, results):
    """Trains, evaluates, and adds a line to the file `results`. A run that was stopped resumes."""
    task = TASKS[run.task]
    _pmetal(run, f"{task.flags} {run.flags} --seed {run.seed} --max-steps {run.steps}")
    verdict = json.loads((ROOT / run.folder / "summary.json").read_text())["verdict_details"]
    # Only now, since the untrained model's score is the same for every run.
    _pmetal(run, f"--eval-dataset {task.held_out}")
    with results.open("a") as file:
        line = {"run": asdict(run), "kl_from_start": verdict["kl_from_start"]}
        print(json.dumps(line | _measured(ROOT / run.folder)), file=file)


def _pmetal(run, flags):
    command = [sys.executable, "-m", "pmetal", run.command, "-o", run.folder, "--resume"]
    subprocess.run([*command, *shlex.split(flags)], cwd=ROOT, check=True, stdout=sys.stderr)


def _measured(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = list({line["step"]: line for line in lines if line["event"] == "step"}.values())
    *_, evaluated = (line for line in lines if line["event"] == "eval")

    def average(name):
        values = [step[name] for step in steps if step.get(name) is not None]
        return round(mean(values), 4) if values else None

    accuracy = evaluated["eval/accuracy"]
    return {
        "accuracy": evaluated["eval/task_reward"] if accuracy is None else accuracy,
        "learning_rate": steps[-1]["learning_rate"],
        "stale": average("rollout/stale_tokens"),
        "sampler_gap": average("sampling/logp_diff_mean"),
        "rewards": [round(step.get("reward") or 0, 2) for step in steps],
    }
