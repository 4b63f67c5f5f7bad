"""Held-out accuracy after 60 steps, for each learning rate, algorithm and fast path.

It takes the runs that the results file lacks, and prints the table. Delete the file to start anew.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import click

from benchmarks.learning.runs import Run, read_results, take
from benchmarks.learning.tasks import write_sets

SEEDS = (1, 2, 3)
RATES = ("1e-5", "4e-5", "1e-4", "3e-4")
# Each row is a task, a command and its flags.
ROWS = [
    *((task, "grpo", f"--learning-rate {rate}") for task in ("sums", "reviews") for rate in RATES),
    *(
        ("sums", "grpo", f"--algorithm {name} --learning-rate {rate}")
        for name in ("dapo", "gspo", "cispo")
        for rate in RATES[:2]
    ),
    *(
        ("sums", "grpo", f"{flags} --learning-rate 4e-5")
        for flags in (
            "--algorithm dr-grpo",
            "--async-rewards",
            "--partial-rollouts",
            "--grpo-kv-bits 8",
            "--grpo-kv-bits 4",
            "--reward benchmarks/learning/tasks.py:shuffled",
        )
    ),
    *(("sums", "train", f"--no-thinking --learning-rate {x}") for x in ("1e-5", "1e-4", "4e-4")),
]


@click.command(help=__doc__)
@click.option("--results", default=Path(__file__).with_name("results.jsonl"), type=Path)
@click.option("--jobs", default=2, show_default=True, help="Runs at once, each on one thread.")
@click.option("--table-only", is_flag=True, help="Take no run.")
def main(results, jobs, table_only):
    if not table_only:
        write_sets()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        runs = [run_of(row, seed) for seed in SEEDS for row in ROWS]
        missing = [run for run in runs if run not in read_results(results)]
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda run: take(run, results), missing))
    done = read_results(results)
    print("| Task | Command | Each seed | Mean |\n|---|---|---|--:|")
    for row in ROWS:
        runs = (run_of(row, seed) for seed in SEEDS)
        if scores := [done[run]["accuracy"] for run in runs if run in done]:
            each = ", ".join(f"{score:.2f}" for score in scores)
            print(f"| {row[0]} | `{row[1]} {row[2]}` | {each} | {mean(scores):.2f} |")


def run_of(row, seed):
    task, command, flags = row
    return Run(task, flags, seed, command=command)


if __name__ == "__main__":
    main()
