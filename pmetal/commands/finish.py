"""Ends a training run, whatever stopped it: saves, writes the summary, and says how to resume."""

import logging
import shlex
from pathlib import Path
from typing import Any

from pmetal.checkpoints.state import TrainerState
from pmetal.checkpoints.store import newest_step
from pmetal.commands.verdict import recorded_kl, verdict_of, warn_if_hardly_moved
from pmetal.config.commands import TrainingSettings
from pmetal.errors import Interrupted, PmetalError, RunError
from pmetal.evaluation.figures import comparison
from pmetal.masking import mask_secrets
from pmetal.ops import device, registry
from pmetal.reporting.logs import plain
from pmetal.training.loop import Loop
from pmetal.training.signals import TIMEOUT, Stopper, StopRequested
from pmetal.training.success import check_success

logger = logging.getLogger(__name__)

Summary = dict[str, Any]

_UNKNOWN_WHILE_LOADING = (
    *("dataset", "problems", "skipped_rows", "ranks", "memory_plan"),
    *("train_loss", "reward_mean", "held_out", "held_out_comparison", "best_step", "best_score"),
)


def summary_of(facts: Summary, loop: Loop, kl: float | None = None) -> Summary:
    """`ok` stays false until the run succeeds, since `mlx.launch` hides a rank's exit status."""
    done = loop.recorder.state
    if kl is None and facts["output"]:
        kl = recorded_kl(Path(facts["output"]), done.step)
    return {
        "ok": False,
        **facts,
        "steps": done.step,
        "kernels": registry.choices(),
        "train_loss": done.loss_sum / done.step if done.step else None,
        "reward_mean": done.reward_sum / done.rewarded_steps if done.rewarded_steps else None,
        "held_out": _held_out(done),
        "held_out_comparison": _comparison(done),
        **verdict_of(done, loop.source.measure, kl),
        "best_step": done.best_step,
        "best_score": done.best_score,
        "wall_s": loop.stopper.elapsed,
    }


def conclude(
    settings: TrainingSettings, facts: Summary, loop: Loop, cause: BaseException | None
) -> Summary:
    """Saves the run, and returns its summary or raises. `cause` is what ended the loop early."""
    recorder, world, folder = loop.recorder, loop.updater.world, facts["output"]
    stopped = loop.stopper.reason if isinstance(cause, StopRequested) else None
    if cause is None or stopped == TIMEOUT:
        try:
            check_success(recorder.initial, recorder.state, has_ended=True)
        except RunError as error:
            cause, stopped = error, None
    failure = world.fail(cause) if cause and (not stopped or world.is_lost()) else None
    try:
        recorder.finish()
        folder = recorder.folder and str(recorder.folder)  # it may have been moved
        if not failure:
            world.gather(None)  # no rank succeeds unless rank 0 has saved
    except PmetalError as error:
        if failure and folder and recorder.saved.step < recorder.step:
            logger.warning("Step %d could not be saved. %s", recorder.step, error)
        failure = failure or world.fail(error)

    kl = None
    if not failure and stopped in (None, TIMEOUT) and recorder.state.updated_steps and folder:
        kl = loop.updater.divergence(recorder.last_groups)
    summary = plain(summary_of(facts | {"output": folder}, loop, kl))
    warn_if_hardly_moved(summary, settings.learning_rate)
    if failure:
        summary["error"] = mask_secrets(
            str(failure) if isinstance(failure, PmetalError) else repr(failure)
        )
    else:
        summary |= {"ok": stopped in (None, TIMEOUT)} | ({"stopped": stopped} if stopped else {})
    try:
        recorder.end(summary)
    except RunError as error:
        failure = failure or error

    advice = _advice(settings, folder, world.size, recorder.saved.step)
    if isinstance(failure, PmetalError):
        raise type(failure)(f"{failure} {advice}".strip()) from None
    if failure:  # a bug, which keeps its traceback
        failure.add_note(advice)
        raise failure
    return _stop(summary, stopped, advice) if stopped else summary


def stopped_early(settings: TrainingSettings, folder: Path | None, stopper: Stopper) -> Summary:
    """Ends a run that was stopped while loading, before it had written anything."""
    summary: Summary = {
        "ok": True,
        "method": settings.method,
        "model": settings.model,
        "device": device.name(),
        "kernels": {},
        **dict.fromkeys(_UNKNOWN_WHILE_LOADING),
        "verdict": "unclear",
        "verdict_details": None,
        "output": str(folder) if folder else None,
        "steps": newest_step(folder) if folder and settings.resume else 0,
        "wall_s": stopper.elapsed,
        "stopped": stopper.reason,
    }
    return _stop(summary, str(stopper.reason), "The run was still loading, and wrote nothing.")


def _held_out(done: TrainerState) -> Summary | None:
    if done.first_score is None or done.last_score is None:
        return None
    scores = {"before": done.first_score, "after": done.last_score}
    return {"metric": done.score_name, **scores, "step": done.evaluated_step}


def _comparison(done: TrainerState) -> Summary | None:
    if not (_held_out(done) and done.first_scores and done.score_name):
        return None
    return comparison(done.first_scores, done.last_scores, done.score_name)


def _stop(summary: Summary, reason: str, advice: str) -> Summary:
    if reason != TIMEOUT:
        raise Interrupted(f"{reason}. {advice}".strip()) from None
    logger.info("The time is up. %s", advice)
    return summary


def _advice(settings: TrainingSettings, folder: str | None, ranks: int, saved_step: int) -> str:
    if folder is None:
        return ""
    saved = f"Step {saved_step} is saved." if saved_step else "No step is saved yet."
    if ranks > 1:  # the others have no `config.toml` to read
        flags = shlex.join(["--resume", "-o", folder])
        return f"{saved} To go on, launch the same command with {flags}"
    words = ["pmetal", settings.command, "--resume", "-o", folder]
    words += ["--trust-remote-code"] * settings.trust_remote_code  # which no config.toml can give
    return f"{saved} To go on: {shlex.join(words)}"
