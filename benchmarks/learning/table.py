"""Lays the results out as the table in `docs/performance.md`."""

import math
import re
from itertools import pairwise
from statistics import mean, median

from benchmarks.learning.tasks import REWARDS, TASKS

_HEAD = ["| Task | Flags | Rate | Accuracy by seed | Mean | Tokens |", "|---|---|--:|---|--:|--:|"]


def table(rows, results):
    """A seed that has not been run shows as a dash, and a row with none is left out."""
    lines = (_line(runs, results) for runs in rows if any(run in results for run in runs))
    return "\n".join([*_HEAD, *lines])


def tokens_to(target, curve):
    """The tokens sampled when accuracy first reached `target`, interpolated between evaluations."""
    for (tokens, accuracy), (later_tokens, later_accuracy) in pairwise(curve):
        if accuracy < target <= later_accuracy:
            share = (target - accuracy) / (later_accuracy - accuracy)
            return tokens + share * (later_tokens - tokens)
    return math.inf


def _line(runs, results):
    run, curves = runs[0], [results[run]["curve"] for run in runs if run in results]
    flags, rate = re.match(r"(.*)--learning-rate (\S+)", run.flags).groups()
    flags = "train " * (run.command == "train") + re.sub(rf"{REWARDS}:|[{{}}]", "", flags).strip()
    each = (f"{results[run]['curve'][-1][1]:.2f}" if run in results else "-" for run in runs)
    average = f"{mean(curve[-1][1] for curve in curves):.2f}"
    tokens = _tokens(TASKS[run.task].target, curves)
    cells = [run.task, flags and f"`{flags}`", rate, ", ".join(each), average, tokens]
    return f"| {' | '.join(cells)} |"


def _tokens(target, curves):
    counts = [tokens_to(target, curve) if target else curve[-1][0] for curve in curves]
    if not any(counts):
        return ""
    middle = median(filter(None, counts))
    return f"{round(middle, -2):,.0f}" if math.isfinite(middle) else "not reached"
