"""Takes one training run with the installed command, and keeps what it measured."""

import hashlib
import json
import shlex
import subprocess
import sys
import tomllib
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from statistics import mean

from benchmarks.learning.tasks import SETS, TASKS
from benchmarks.trainers.job import ROOT

RESULTS = Path(__file__).with_name("results.jsonl")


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


# A run's flags name one as `--teacher {NAME}`.
TEACHERS = {
    "larger": Run("sums, 360M", "--learning-rate 4e-5", 1),
    "terse": Run("sums", "--no-thinking --learning-rate 1e-4", 1, command="train"),
}


def read_results(path):
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {Run(**line.pop("run")): line for line in lines}


def take(run, results):
    """Trains, evaluates, and adds a line to the file `results`. A run that was stopped resumes."""
    _train(run)
    summary = json.loads((ROOT / run.folder / "summary.json").read_text())
    if "--eval-every" not in run.flags:  # only now, which spares evaluating the untrained model
        _pmetal(run, f"--eval-dataset {TASKS[run.task].held_out}")
    line = {"run": asdict(run), "verdict": summary["verdict"]}
    line["kl_from_start"] = summary["verdict_details"]["kl_from_start"]
    with results.open("a") as file:
        print(json.dumps(line | _measured(run)), file=file)


def _train(run):
    task = TASKS[run.task]
    for name, teacher in TEACHERS.items():
        if f"{{{name}}}" in run.flags and not (ROOT / teacher.folder / "summary.json").exists():
            _train(teacher)
    flags = run.flags.format(**{name: teacher.folder for name, teacher in TEACHERS.items()})
    flags += f" --eval-dataset {task.held_out}" * ("--eval-every" in flags)
    _pmetal(run, f"{task.flags} {flags} --seed {run.seed} --max-steps {run.steps}")


def _pmetal(run, flags):
    command = [sys.executable, "-m", "pmetal", run.command, "-o", run.folder, "--resume"]
    subprocess.run([*command, *shlex.split(flags)], cwd=ROOT, check=True, stdout=sys.stderr)


def _measured(run):
    """`curve` has the tokens sampled so far, and the held-out accuracy, at each evaluation."""
    folder, metric = ROOT / run.folder, TASKS[run.task].metric
    config = tomllib.loads((folder / "config.toml").read_text())
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = list({line["step"]: line for line in lines if line["event"] == "step"}.values())
    tokens = [0, *accumulate(_sampled_tokens(step, config) for step in steps)]

    def average(name):
        values = [step[name] for step in steps if step.get(name) is not None]
        return round(mean(values), 4) if values else None

    return {
        "curve": [[tokens[x["step"]], x[metric]] for x in lines if x["event"] == "eval"],
        "stale": average("rollout/stale_tokens"),
        "sampler_gap": average("sampling/logp_diff_mean"),
        "rewards": [round(step.get("reward") or 0, 2) for step in steps],
    }


def _sampled_tokens(step, config):
    """It counts the groups that dynamic sampling dropped too."""
    groups = step.get("dynamic_sampling/sampled_groups", config["prompts_per_step"])
    of_group = config.get("num_generations", 0) * step.get("completions/mean_length", 0)
    return round(groups * of_group * (1 - step.get("curriculum/half_groups", 0) / 2))
