"""The tasks that the learning experiments train on, and their held-out problems."""

import json
import runpy
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.trainers.job import ROOT

SETS = Path("output/learning/sets")  # from the repository's root
REWARDS = "benchmarks/learning/rewards.py"
HELD_OUT = 400
MIXED = (48, 321)  # problems in the two mixed sets: many epochs, and one


@dataclass(frozen=True)
class Task:
    flags: str
    held_out: str
    metric: str = "eval/task_reward"
    target: float | None = None  # the held-out accuracy up to which sampled tokens are counted


def _sums(size="135M", tokens=24):
    flags = f"-m HuggingFaceTB/SmolLM2-{size}-Instruct -d datasets/addition.jsonl"
    flags += f" --system-prompt 'Answer briefly.' --max-completion-length {tokens}"
    return Task(flags, f"{SETS}/sums_test.jsonl", "eval/accuracy")


_WORDS = "-m HuggingFaceTB/SmolLM2-135M-Instruct --max-completion-length 4"
TASKS = {
    "sums": _sums(),
    "sums, 360M": _sums("360M"),
    "sums in 4 tokens": _sums(tokens=4),
    "reviews": Task(
        f"{_WORDS} -d datasets/reviews.jsonl --reward exact", "datasets/reviews_test.jsonl"
    ),
    **{
        f"{size} mixed": Task(
            f"{_WORDS} -d {SETS}/mixed_{size}.jsonl --reward {REWARDS}:first_word",
            f"{SETS}/mixed_test.jsonl",
            target=0.9,
        )
        for size in MIXED
    },
}


def write_sets():
    """Writes the sets that `datasets/` lacks."""
    addition_rows = runpy.run_path(str(ROOT / "datasets/generate.py"))["addition_rows"]
    trained = {_terms(row) for row in _read("addition")}
    unseen = [row for row in addition_rows(Random(1), 2 * HELD_OUT) if _terms(row) not in trained]
    _write("sums_test", unseen[:HELD_OUT])

    for size in MIXED:
        _write(f"mixed_{size}", _mixed(size // 3))
    _write("mixed_test", map(_review, _read("reviews_test")))


def _mixed(third):
    random = Random(0)
    trivial = map(_counting, random.sample(range(1, max(90, third + 1)), third))
    out_of_reach = (_product(*random.sample(range(101, 999), 2)) for _ in range(third))
    return [*trivial, *map(_review, _read("reviews")[:third]), *out_of_reach]


def _counting(first):
    numbers = ", ".join(map(str, range(first, first + 5)))
    return _row(f"Count from {first} to {first + 9}.", first + 5, prefill=f"{numbers},")


def _product(a, b):
    return _row(f"What is {a} × {b}?", a * b)


def _review(row):
    return _row(row["text"], row["label"], prefill="The review is")


def _row(question, gold, prefill=None):
    prompt = [{"role": "user", "content": question}]
    prompt += [{"role": "assistant", "content": prefill}] if prefill else []
    return {"prompt": prompt, "solution": str(gold)}


def _terms(row):
    return frozenset(row["problem"].removesuffix("?").split())


def _read(name):
    return list(map(json.loads, (ROOT / f"datasets/{name}.jsonl").read_text().splitlines()))


def _write(name, rows):
    path = ROOT / SETS / f"{name}.jsonl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
