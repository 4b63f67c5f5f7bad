"""The tasks that the learning experiments train on, and their held-out problems."""

import json
import runpy
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.trainers.job import ROOT, last_number

SETS = Path("output/learning/sets")  # from the repository's root
HELD_OUT = 400
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO = f"-m {SMALL} --system-prompt 'Answer briefly.' --max-completion-length 24"


@dataclass(frozen=True)
class Task:
    flags: str
    held_out: str


TASKS = {
    "sums": Task(f"{_DEMO} -d datasets/addition.jsonl", f"{SETS}/sums_test.jsonl"),
    "reviews": Task(
        f"-m {SMALL} -d datasets/reviews.jsonl --reward exact --max-completion-length 4",
        "datasets/reviews_test.jsonl",
    ),
}


def shuffled(completions, solution, completion_ids, trainer_state, **_):
    """The control: a group's marks for right answers, dealt to its completions at random."""
    marks = last_number(completions, completion_ids, solution)
    Random(f"{trainer_state.global_step} {solution[0]}").shuffle(marks)
    return marks


def write_sets():
    """Writes the sets that `datasets/` lacks."""
    addition_rows = runpy.run_path(str(ROOT / "datasets/generate.py"))["addition_rows"]
    trained = {_terms(row) for row in _read(ROOT / "datasets/addition.jsonl")}
    unseen = [row for row in addition_rows(Random(1), 2 * HELD_OUT) if _terms(row) not in trained]
    _write("sums_test", unseen[:HELD_OUT])


def _terms(row):
    return frozenset(row["problem"].removesuffix("?").split())


def _read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _write(name, rows):
    path, text = ROOT / SETS / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
