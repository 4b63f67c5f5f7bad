"""Held-out accuracy for each learning rate, algorithm and fast path, over three seeds.

It takes the runs that the results file lacks, and prints the table. Delete the file to start anew.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from benchmarks.learning.rows import ROWS, SEEDS
from benchmarks.learning.runs import RESULTS, TEACHERS, read_results, take
from benchmarks.learning.table import table
from benchmarks.learning.tasks import write_sets


@click.command(help=__doc__)
@click.option("--results", default=RESULTS, type=Path, help="Default: the repository's.")
@click.option("--jobs", default=2, show_default=True, help="Runs at once, each on one thread.")
@click.option("--table-only", is_flag=True, help="Take no run.")
def main(results, jobs, table_only):
    if not table_only:
        write_sets()
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        runs = [run for seed in SEEDS for row in ROWS for run in row if run.seed == seed]
        missing = [run for run in runs if run not in read_results(results)]
        teachers = [run for run in missing if run in TEACHERS.values()]
        for batch in (teachers, [run for run in missing if run not in teachers]):
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(lambda run: take(run, results), batch))
    print(table(ROWS, read_results(results)))


if __name__ == "__main__":
    main()
