"""Works out the part of a run's summary that says whether the model improved."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pmetal.checkpoints.folder import SUMMARY_FILE
from pmetal.checkpoints.state import TrainerState
from pmetal.errors import InputError
from pmetal.evaluation.figures import Measure
from pmetal.evaluation.verdict import Change, on_first_draws, on_held_out
from pmetal.models.files import read_optional
from pmetal.records import ProblemScore

logger = logging.getLogger(__name__)

_HARDLY_MOVED = 0.01  # nats per token


def verdict_of(done: TrainerState, measure: Measure, kl: float | None) -> dict[str, Any]:
    """`measure` is that of the training problems, and `kl` how far the policy has moved."""
    change = _change(done, measure)
    in_text = ("verdict", "note", "is_scored")
    details = {name: x for name, x in asdict(change).items() if name not in in_text}
    return {
        "verdict": change.verdict,
        "verdict_details": details | {"kl_from_start": kl, "text": change.sentence},
    }


def recorded_kl(folder: Path, step: int) -> float | None:
    """The KL in the run's summary, if that is of this step. A resume has no samples to measure."""
    with contextlib.suppress(InputError, KeyError, TypeError):  # a summary can be written again
        if (summary := read_optional(folder, SUMMARY_FILE))["steps"] == step:
            kl = summary["verdict_details"]["kl_from_start"]
            return kl if isinstance(kl, float) else None
    return None


def warn_if_hardly_moved(summary: dict[str, Any], learning_rate: float) -> None:
    kl = summary["verdict_details"]["kl_from_start"]
    if summary["verdict"] == "unclear" and kl is not None and kl < _HARDLY_MOVED:
        logger.warning(
            "The policy has hardly moved: its KL from the start is %.1g nats per token. Raise "
            "--learning-rate from %g, or take more steps with --max-steps.",
            *(kl, learning_rate),
        )


def _change(done: TrainerState, measure: Measure) -> Change:
    """Held-out scores are used if they include the last step's, which a stopped run's do not."""
    if done.first_scores and done.score_name and done.evaluated_step == done.step > 0:
        before = _by_problem(done.first_scores, done.first_truncated)
        after = _by_problem(done.last_scores, done.last_truncated)
        if before:
            return on_held_out(before, after, done.score_name)
    change = on_first_draws(done.first_draws, measure, done.later_draws)
    if measure != "loss" and done.updated_steps and not done.rewarded_steps:
        return replace(change, is_scored=False, note="See whether teacher/kl fell in the metrics.")
    if change.verdict == "unclear" and done.last_scores and not done.first_scores:
        note = "No held-out scores from before training compare with these: use `pmetal eval`."
        return replace(change, note=note)
    return change


def _by_problem(scores: Sequence[float | None], truncated: Sequence[bool]) -> list[ProblemScore]:
    samples = enumerate(itertools.zip_longest(scores, truncated, fillvalue=False))
    return [
        ProblemScore(n, x, float(cut), x * bool(cut)) for n, (x, cut) in samples if x is not None
    ]
