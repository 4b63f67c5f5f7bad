"""The experiments. Each is a row of the table, and is run with every seed."""

from dataclasses import replace

from benchmarks.learning.runs import TEACHERS, Run
from benchmarks.learning.tasks import REWARDS

SEEDS = (1, 2, 3)
RATES = ("1e-5", "4e-5", "1e-4", "3e-4")
# Rows name their rate, so that their results stay true if the default changes.
DEFAULT = "--learning-rate 4e-5"
WATCHED = f"{DEFAULT} --eval-every 10"
PATHS = (
    *("--algorithm dr-grpo", "--async-rewards", "--partial-rollouts"),
    *("--grpo-kv-bits 8", "--grpo-kv-bits 4", f"--reward {REWARDS}:shuffled"),
)


def _mixed(flags, steps, reward="first_word"):
    return Run("mixed", f"--reward {REWARDS}:{reward} {flags}", 1, steps)


_FIRST_SEED = [
    *(Run("sums", WATCHED if rate == "4e-5" else f"--learning-rate {rate}", 1) for rate in RATES),
    *(Run("reviews", f"--learning-rate {rate}", 1) for rate in RATES),
    TEACHERS["larger"],
    *(
        Run("sums", f"--algorithm {name} --learning-rate {rate}", 1)
        for name in ("dapo", "gspo", "cispo")
        for rate in RATES[:2]
    ),
    *(Run("sums", f"{flags} {DEFAULT}", 1) for flags in PATHS),
    *(
        Run("sums", f"--no-thinking --learning-rate {rate}", 1, command="train")
        for rate in ("1e-5", "1e-4", "4e-4")
    ),
    _mixed(WATCHED, 100),
]
ROWS = [
    [replace(run, seed=seed) for seed in (SEEDS[:1] if run == TEACHERS["larger"] else SEEDS)]
    for run in _FIRST_SEED
]
