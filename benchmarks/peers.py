"""Runs pmetal and its peers in turn on the same work, and prints a table for each workload."""

import json
import platform
import subprocess
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import click
import psutil

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
from benchmarks.trainers import launch
from benchmarks.trainers.job import Job, Report
from benchmarks.trainers.results import Result, check, combine, table
from benchmarks.trainers.weights import stage
from benchmarks.trainers.workloads import WORKLOADS, questions, render
from pmetal.errors import InputError
from pmetal.models.hub import locate


def compare(
    name: str, trainers: list[str], source: Path, gsm8k: Path, steps: int | None, repeats: int
) -> tuple[list[Result], dict[str, str]]:
    """Returns the results, and why each trainer without one failed."""
    from transformers import AutoTokenizer

    workload = WORKLOADS[name]
    weights = stage(source, launch.HOME / "model", random_qwen3=workload.memory)
    tokenizer = AutoTokenizer.from_pretrained(weights.folder)
    count = (steps or workload.steps) * workload.prompts_per_step
    asked = questions(workload, count, gsm8k, tokenizer)
    texts = [render(question, tokenizer) for question in asked]
    lengths = [len(tokenizer.encode(text)) for text in texts]
    click.echo(
        f"\n### {name}\n\n{workload}; prompts of {min(lengths)}-{max(lengths)} tokens; "
        f"{weights.gb:.2f} GB of weights.\n"
    )

    runs: dict[str, list[tuple[Report, float]]] = {trainer: [] for trainer in trainers}
    failures: dict[str, str] = {}
    for repeat in range(repeats):  # the outer loop, so that a slow spell falls on all trainers
        for trainer in [trainer for trainer in trainers if trainer not in failures]:
            click.echo(f"{name}: {trainer}, run {repeat + 1} of {repeats}", err=True)
            job = Job(
                str(weights.folder),
                asked,
                texts,
                max(lengths),
                workload.prompts_per_step,
                workload.group_size,
                workload.max_tokens,
                workload.beta,
                lean=workload.memory,
                seed=repeat,
                folder=str(launch.HOME / "runs" / name / trainer),
            )
            try:
                report, peak = launch.run(trainer, job)
                check(job, weights, report)
                runs[trainer].append((report, peak))
            except (RuntimeError, subprocess.CalledProcessError) as error:
                failures[trainer] = str(error)

    prompt_tokens = fmean(lengths) * workload.prompts_per_step
    results = [
        combine(trainer, runs[trainer], weights, prompt_tokens, reference=workload.beta > 0)
        for trainer in trainers
        if trainer not in failures
    ]
    return results, failures


def _trainers(_context: click.Context, _option: click.Parameter, value: str) -> list[str]:
    names = list(dict.fromkeys(value.split(",")))
    if not set(names) <= set(launch.TRAINERS):
        raise click.BadParameter(f"choose among {','.join(launch.TRAINERS)}")
    return names


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--workload",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    default=["gsm8k"],
    help="Repeatable.",
)
@click.option("--trainers", default=",".join(launch.TRAINERS), callback=_trainers)
@click.option("--steps", type=click.IntRange(1), help="Steps a run. Default: 3, or 1 for memory.")
@click.option("--repeats", type=click.IntRange(1), default=2, help="Runs of each trainer.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub id or folder.")
@click.option(
    "--data",
    envvar="PMETAL_PUBLIC_DATA",
    show_envvar=True,
    required=True,
    type=click.Path(path_type=Path),
    help="A folder with gsm8k/train.jsonl.",
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save every figure.",
)
def main(
    workload: tuple[str, ...],
    trainers: list[str],
    steps: int | None,
    repeats: int,
    model: str,
    data: Path,
    json_file: Path | None,
) -> None:
    gsm8k = data / "gsm8k" / "train.jsonl"
    if not gsm8k.is_file():
        raise click.UsageError(f"{gsm8k} is missing. Put GSM8K's training split there.")
    if json_file and not json_file.parent.is_dir():
        raise click.UsageError(f"--json: the folder {json_file.parent} does not exist.")
    try:
        source = locate(model)
    except InputError as error:
        raise click.UsageError(str(error)) from None

    machine = f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} cores"
    click.echo(f"{model} in float32 on {machine}.")
    saved, failed = {}, False
    for name in workload:
        results, failures = compare(name, trainers, source, gsm8k, steps, repeats)
        if results:
            click.echo(table(results))
        for trainer, why in failures.items():
            click.echo(f"\n{trainer} failed: {why}")
        failed |= bool(failures)
        saved[name] = {"results": [asdict(result) for result in results], "failures": failures}
        if json_file:
            record = {"model": model, "machine": machine, "workloads": saved}
            json_file.write_text(json.dumps(record, indent=2))
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
