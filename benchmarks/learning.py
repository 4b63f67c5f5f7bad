"""Held-out accuracy before and after the demo, for each seed, algorithm and fast path."""

import json
import random
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.trainers.job import ROOT, last_number

RUNS = {
    "seed-42": "",
    "seed-1": "--seed 1",
    "seed-2": "--seed 2",
    "shuffled": f"--reward {Path(__file__).resolve().relative_to(ROOT)}:shuffled",
    "dapo": "--dapo",
    "gspo": "--algorithm gspo",
    "dr-grpo": "--algorithm dr-grpo",
    "cispo": "--algorithm cispo",
    "cispo-slower": "--algorithm cispo --learning-rate 7.5e-5",
    "kv4-speculative": "--grpo-kv-bits 4 --speculative",
    "async": "--async-rewards",
}


def shuffled(completions, solution, completion_ids, trainer_state, **_):
    """The control: a group's marks for right answers, dealt to its completions at random."""
    marks = last_number(completions, completion_ids, solution)
    random.Random(f"{trainer_state.global_step} {solution[0]}").shuffle(marks)
    return marks


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option(
    "--output", default="output/learning", show_default=True, type=click.Path(path_type=Path)
)
def main(names, output):
    print("| Run | Flags | Before | After | Length after |\n|---|---|--:|--:|--:|")
    for name in names or RUNS:
        folder = output.absolute() / name
        demo = ["--config", "examples/demo.toml", "-o", folder, "--resume", *RUNS[name].split()]
        command = [sys.executable, "-m", "pmetal", "grpo", *demo]  # a finished run takes no step
        subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        before, *_, after = (line for line in lines if line["event"] == "eval")
        print(
            f"| {name} | {RUNS[name] and f'`{RUNS[name]}`'} | {before['eval/accuracy']:.2f} "
            f"| {after['eval/accuracy']:.2f} | {after['eval/mean_length']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
