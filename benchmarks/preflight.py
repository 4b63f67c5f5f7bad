"""Times `pmetal grpo --dry-run` on generated rows, and measures the memory of all its processes."""

import contextlib
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

TARGET_ROWS, TARGET_S, TARGET_BYTES = 100_000, 10.0, 1e9

_NAMES = ("Ada", "Bruno", "Chidi", "Dara", "Emre", "Fen")
_THINGS = ("apples", "stamps", "marbles", "tickets", "bolts", "postcards")


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", type=int, multiple=True, default=(TARGET_ROWS, 10 * TARGET_ROWS))
def main(model: str, rows: tuple[int, ...]) -> None:
    """Exits 1 if 100,000 rows take 10 s or 1 GB, or more rows take more than their share."""
    print("| Rows | File, MB | Wall, s | CPU, s | Peak resident, MB |\n|---|---|---|---|---|")
    passed = True
    for count in rows:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch) / "rows.jsonl"
            write_rows(file, count)
            wall, cpu, resident = _dry_run(model, file, count)
            size = file.stat().st_size / 1e6
        print(f"| {count:,} | {size:.0f} | {wall:.1f} | {cpu:.1f} | {resident / 1e6:.0f} |")
        share = max(1, count / TARGET_ROWS)
        passed &= wall < share * TARGET_S and resident < share * TARGET_BYTES
    sys.exit(not passed)


def write_rows(file: Path, count: int) -> None:
    """Word problems of GSM8K's form and length, nearly all with different answers."""
    generator = random.Random(0)
    with file.open("w") as stream:
        for _ in range(count):
            name, things = generator.choice(_NAMES), generator.choice(_THINGS)
            boxes, each, lost = (generator.randrange(100, 10_000) for _ in range(3))
            total = boxes * each
            question = (
                f"{name} runs a warehouse that holds {boxes} boxes, and each box has {each} "
                f"{things} in it. During the yearly count it turns out that {lost} of the {things} "
                f"are damaged and have to be thrown away. How many {things} does {name} have left?"
            )
            answer = (
                f"There are {boxes} boxes of {each} {things}, which makes {boxes} * {each} = "
                f"<<{boxes}*{each}={total}>>{total} {things} before the count.\nAfter throwing "
                f"away the damaged ones, {name} has {total} - {lost} = "
                f"<<{total}-{lost}={total - lost}>>{total - lost} left.\n#### {total - lost}"
            )
            stream.write(json.dumps({"question": question, "answer": answer}) + "\n")


def _dry_run(model: str, file: Path, count: int) -> tuple[float, float, int]:
    """Wall and CPU seconds, and the most that it and its workers were seen to hold together."""
    command = [sys.executable, "-m", "pmetal", "grpo", "-m", model, "-d", str(file)]
    command += ["-o", str(file.parent / "run"), "--dry-run", "--json"]
    began, cpu, resident = time.perf_counter(), _children_cpu(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):  # one of them has just ended
                family = (job, *job.children(recursive=True))
                resident = max(resident, sum(one.memory_info().rss for one in family))
            time.sleep(0.05)
        out, errors = job.communicate()
    if job.returncode or json.loads(out)["problems"] != count:
        raise click.ClickException(errors)
    return time.perf_counter() - began, _children_cpu() - cpu, resident


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
