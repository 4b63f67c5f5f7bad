"""Times `pmetal report` on a long synthetic run, beside the time to merely parse its logs."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.reporting.synthetic import write_run

TARGET_S = 5.0


@click.command()
@click.option("--steps", default=10_000, show_default=True, help="Each has 32 completions.")
def main(steps: int) -> None:
    """Exits 1 if a report takes 5 s or more, the interpreter's start included."""
    with tempfile.TemporaryDirectory() as scratch:
        run, page = Path(scratch) / "run", Path(scratch) / "report.html"
        with contextlib.redirect_stderr(io.StringIO()):
            write_run(run, steps)
        logs = list(run.glob("*.jsonl"))
        parsing = _parse(logs)
        reports = {
            "pmetal report": _report(run),
            "pmetal report --html": _report(run, "--html", page),
        }
        size = sum(path.stat().st_size for path in logs)
        print(f"{steps:,} steps: logs of {size / 1e6:.0f} MB", end=", ")
        print(f"a page of {page.stat().st_size / 1e6:.1f} MB\n")
    print("| Job | Seconds | Against parsing |\n|---|---|---|")
    for job, seconds in {"`json.loads` of every line": parsing, **reports}.items():
        print(f"| {job} | {seconds:.2f} | {seconds / parsing:.2f} |")
    sys.exit(max(reports.values()) >= TARGET_S)


def _parse(logs: list[Path]) -> float:
    started = time.perf_counter()
    for path in logs:
        with path.open(encoding="utf-8") as file:
            for line in file:
                json.loads(line)
    return time.perf_counter() - started


def _report(*arguments: Path | str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "pmetal", "report", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
