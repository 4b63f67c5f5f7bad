"""The experiments. Each is a row of the table, and is run with every seed."""

from dataclasses import replace

from benchmarks.learning.runs import TEACHERS, Run
from benchmarks.learning.tasks import REWARDS

SEEDS = (1, 2, 3)
RATES = ("1e-5", "4e-5", "1e-4", "3e-4")
PATHS = (
    *("--algorithm dr-grpo", "--async-rewards", "--partial-rollouts"),
    *("--grpo-kv-bits 8", "--grpo-kv-bits 4", f"--reward {REWARDS}:shuffled"),
)


def _row(task, flags="", rate="4e-5", steps=60, every=None, command="grpo"):
    """It names its rate, so that its results stay true if the default changes."""
    flags = f"{flags} --learning-rate {rate}" + f" --eval-every {every}" * bool(every)
    run = Run(task, flags.strip(), SEEDS[0], steps, command)
    return [replace(run, seed=seed) for seed in SEEDS]


ROWS = [
    *(_row(task, rate=rate) for task in ("sums", "reviews") for rate in RATES),
    [TEACHERS["larger"]],
    *(
        _row("sums", f"--algorithm {name}", rate)
        for name in ("dapo", "gspo", "cispo")
        for rate in RATES[:2]
    ),
    *(_row("sums", flags) for flags in PATHS),
    *(_row("sums", "--no-thinking", rate, command="train") for rate in ("1e-5", "1e-4", "4e-4")),
    _row("sums", "--teacher {larger} --num-generations 2", "1e-4"),
    _row("sums in 4 tokens"),
    _row("sums in 4 tokens", "--teacher {terse} --reward accuracy@0 --num-generations 4", "1e-4"),
    _row("48 mixed", steps=100, every=10),
    _row("48 mixed", "--curriculum", every=10),
    _row("48 mixed", "--dapo", steps=21, every=3),
    _row("48 mixed", "--dapo --curriculum", steps=18, every=3),
    _row("321 mixed", steps=80, every=10),
    _row("321 mixed", "--curriculum", steps=80, every=10),
]
