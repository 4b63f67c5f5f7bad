"""Lays the results out as the table in `docs/performance.md`."""

import math
import re
from itertools import pairwise
from statistics import mean, median

from benchmarks.learning.tasks import REWARDS, TASKS

_HEAD = "| Task | Flags | Steps | Accuracy, by seed | Mean | Tokens to the target |\n|---|---|--:|---|--:|--:|"  # noqa: E501
_UNSHOWN = rf"--eval-every \d+|--learning-rate 4e-5|--reward {REWARDS}:first_word|{REWARDS}:|[{{}}]"


def table(rows, results):
    """A run that has not been taken shows as a dash."""
    return "\n".join([_HEAD, *(_line(runs, results) for runs in rows)])


def _line(runs, results):
    run, curves = runs[0], [results[run]["curve"] for run in runs if run in results]
    flags = re.sub(_UNSHOWN, "", run.flags).split()
    flags = ["train", *flags] if run.command == "train" else flags
    each = (f"{results[run]['curve'][-1][1]:.2f}" if run in results else "-" for run in runs)
    average = f"{mean(curve[-1][1] for curve in curves):.2f}" if curves else ""
    target, tokens = TASKS[run.task].target, ""
    if target and curves and "--eval-every" in run.flags:
        middle = median(tokens_to(target, curve) for curve in curves)
        tokens = f"{middle:,.0f}" if math.isfinite(middle) else "not reached"
    shown = f"`{' '.join(flags)}`" if flags else ""
    return f"| {run.task} | {shown} | {run.steps} | {', '.join(each)} | {average} | {tokens} |"


def tokens_to(target, curve):
    """The tokens sampled when accuracy first reached `target`, interpolated between evaluations."""
    for (tokens, accuracy), (later_tokens, later_accuracy) in pairwise(curve):
        if accuracy < target <= later_accuracy:
            share = (target - accuracy) / (later_accuracy - accuracy)
            return tokens + share * (later_tokens - tokens)
    return math.inf
