"""pmetal, through its command line, with the memory plan that it chooses for itself."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from benchmarks.trainers import job as shared
from benchmarks.trainers.job import EVAL_EVERY, LORA_ALPHA, LORA_RANK, ROOT, Job, Report, Step


def command(job: Job) -> list[str]:
    dataset = Path(job.folder, "prompts.jsonl")
    rows = [{"prompt": text} for text in job.questions]
    for row, answer in zip(rows, job.answers or (), strict=False):
        row["solution"] = answer
    dataset.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {
        "model": job.model,
        "dataset": dataset,
        "output": Path(job.folder, "run"),
        "system-prompt": job.system_prompt,
        "dtype": "float32",
        "reward": f"{shared.__file__}:{job.reward.__name__}",
        "max-steps": job.steps,
        "prompts-per-step": job.prompts_per_step,
        "num-generations": job.group_size,
        "max-completion-length": job.max_tokens,
        "beta": job.beta,
        "lora-r": LORA_RANK,
        "lora-alpha": LORA_ALPHA,
        "learning-rate": job.learning_rate,
        "seed": job.seed,
    }
    if job.held_out:
        flags |= {"eval-dataset": job.held_out, "eval-every": EVAL_EVERY}
    words = [sys.executable, "-m", "pmetal", "grpo", *(f"--{k}={v}" for k, v in flags.items())]
    return [*words, f"--max-memory={_least_budget(words)}"] if job.lean else words


def _least_budget(words: list[str]) -> str:
    """pmetal's leanest setting, which it names when it refuses a smaller one."""
    ask = [*words, "--max-memory=0.001", "--dry-run"]
    refusal = subprocess.run(ask, cwd=ROOT, capture_output=True, text=True, check=False).stderr
    if not (match := re.search(r"at\s+least\s+([\d.]+)\s+GB", refusal)):
        raise RuntimeError(f"pmetal named no least budget: {refusal}")
    return match[1]


def read(job: Job) -> Report:
    run = Path(job.folder, "run")
    lines = [line for line in _lines(run / "metrics.jsonl") if line["event"] == "step"]
    completions = _lines(run / "completions.jsonl")
    if {row["prompt"] for row in completions} != set(job.prompts):
        raise RuntimeError("pmetal's prompts are not the job's")
    if not job.answers and any(line["frac_reward_zero_std"] for line in lines):
        raise RuntimeError("a group's rewards tied, which lets pmetal skip it")
    rows = Counter(row["step"] for row in completions)
    steps = [
        Step(
            line["time/step_s"],
            round(line["completions/mean_length"] * rows[line["step"]]),
            rows[line["step"]],
            line.get("kl"),
        )
        for line in lines
    ]
    adapter = load_file(run / "adapters.safetensors").values()
    return Report(
        steps,
        sum(tensor.size for tensor in adapter),
        "+".join(sorted({tensor.dtype.name for tensor in adapter})),
        shared.mlx_gflops(),
        max(line["memory/peak_gb"] for line in lines),
    )


def accuracies(job: Job) -> list[float]:
    lines = _lines(Path(job.folder, "run", "metrics.jsonl"))
    return [line["eval/accuracy"] for line in lines if line["event"] == "eval"]


def _lines(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
