"""pmetal and TRL on the demo's task with equal settings: seconds of training to an accuracy."""

import itertools
import json
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import click

import pmetal
from benchmarks.trainers import launch, run_pmetal
from benchmarks.trainers.job import ANSWER_TOKENS, EVAL_EVERY, ROOT, Job
from benchmarks.trainers.results import check
from benchmarks.trainers.weights import Weights, stage
from benchmarks.trainers.workloads import render
from pmetal.models.hub import locate

STEPS, PROMPTS, GROUP = 20, 4, 8
GOAL = 0.5
SYSTEM_PROMPT = "Answer briefly."
HELD_OUT, SPLIT = str(ROOT / "datasets" / "addition_test.jsonl"), "[:100]"


@dataclass(frozen=True)
class Curve:
    trainer: str
    seed: int
    tokens: int  # of completions
    seconds: list[float]  # of training before each evaluation
    accuracies: list[float]

    def seconds_to(self, goal: float) -> float:
        """Interpolated between evaluations, and infinite for a run that never gets there."""
        if self.accuracies[0] >= goal:
            return 0.0
        points = list(zip(self.seconds, self.accuracies, strict=True))
        for (began, low), (ended, high) in itertools.pairwise(points):
            if low < goal <= high:
                return began + (ended - began) * (goal - low) / (high - low)
        return float("inf")


def job_for(trainer: str, seed: int, weights: Weights) -> Job:
    from transformers import AutoTokenizer

    lines = (ROOT / "datasets" / "addition.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in random.Random(seed).sample(lines, STEPS * PROMPTS)]
    tokenizer = AutoTokenizer.from_pretrained(weights.folder)
    prompts = [render(row["problem"], tokenizer, SYSTEM_PROMPT) for row in rows]
    return Job(
        str(weights.folder),
        [row["problem"] for row in rows],
        prompts,
        max(len(tokenizer.encode(prompt)) for prompt in prompts),
        PROMPTS,
        GROUP,
        ANSWER_TOKENS,
        beta=0,
        lean=False,
        seed=seed,
        folder=str(launch.HOME / "runs" / f"race-{seed}" / trainer),
        system_prompt=SYSTEM_PROMPT,
        learning_rate=3e-4,
        answers=[row["solution"] for row in rows],
        held_out=f"{HELD_OUT}:{SPLIT}",
    )


def peers_accuracies(job: Job) -> list[float]:
    """Of the base and each checkpoint, under the noise and grading of pmetal's own evaluations."""
    results = [
        pmetal.evaluate(
            model=job.model,
            adapter=Path(job.folder, f"checkpoint-{step}"),
            dataset=HELD_OUT,
            split=SPLIT,
            system_prompt=job.system_prompt,
            max_completion_length=job.max_tokens,
            num_generations=1,
            temperature=1.0,
            dtype="float32",
            seed=job.seed,
        )
        for step in range(EVAL_EVERY, STEPS + 1, EVAL_EVERY)
    ]
    return [results[0]["base"]["accuracy"], *(result["adapter"]["accuracy"] for result in results)]


def race(seed: int, weights: Weights) -> list[Curve]:
    curves: list[Curve] = []
    for trainer in ("pmetal", "trl"):
        click.echo(f"seed {seed}: {trainer}", err=True)
        job = job_for(trainer, seed, weights)
        report, _ = launch.run(trainer, job)
        check(job, weights, report)
        accuracies = (run_pmetal.accuracies if trainer == "pmetal" else peers_accuracies)(job)
        seconds = list(itertools.accumulate((step.seconds for step in report.steps), initial=0.0))
        tokens = sum(step.tokens for step in report.steps)
        curves.append(Curve(trainer, seed, tokens, seconds[::EVAL_EVERY], accuracies))
    return curves


def table(curves: list[Curve]) -> str:
    lines = [
        f"| Trainer | Seed | Seconds to {GOAL} | Seconds for {STEPS} steps | Tokens | Accuracy |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    medians = {}
    for trainer in ("pmetal", "trl"):
        own = [curve for curve in curves if curve.trainer == trainer]
        medians[trainer] = median(curve.seconds_to(GOAL) for curve in own)
        lines += [
            f"| {trainer} | {c.seed} | {c.seconds_to(GOAL):.0f} | {c.seconds[-1]:.0f} "
            f"| {c.tokens:,} | {c.accuracies[-1]:.2f} |"
            for c in own
        ]
    ratio = medians["pmetal"] / medians["trl"]
    return "\n".join([*lines, f"\npmetal's median time to {GOAL} is {ratio:.2f} of TRL's."])


def plot(curves: list[Curve], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = {"pmetal": ("pmetal", "o-C0"), "trl": ("TRL", "s--C1")}
    lines = {}
    for curve in curves:
        label, style = styles[curve.trainer]
        (lines[label],) = axes.plot(curve.seconds, curve.accuracies, style, markersize=4)
    axes.axhline(GOAL, color="grey", linewidth=0.6)
    axes.set(xlabel="Seconds of training", ylabel="Held-out accuracy", xlim=0, ylim=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(lines.values(), lines.keys(), frameon=False, title="A line for each seed")
    figure.savefig(file, dpi=120)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or folder.")
@click.option("--seeds", default=3, type=click.IntRange(1))
@click.option(
    "--output",
    default="output/race",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder for curves.json and race.png.",
)
def main(model: str, seeds: int, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    weights = stage(locate(model), launch.HOME / "model", random_qwen3=False)
    curves: list[Curve] = []
    for seed in range(seeds):
        curves += race(seed, weights)
        (output / "curves.json").write_text(json.dumps([asdict(curve) for curve in curves]))
    click.echo(table(curves))
    plot(curves, output / "race.png")


if __name__ == "__main__":
    main()
