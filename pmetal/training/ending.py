"""However a run ends, it saves what it can, writes its summary, and says how to go on."""

import logging
import shlex
from pathlib import Path

from pmetal.checkpoints.store import newest_step
from pmetal.config.commands import TrainingSettings
from pmetal.errors import Interrupted, PmetalError, RunError
from pmetal.ops import device, registry
from pmetal.training.job import Job, Summary
from pmetal.training.journal import Journal
from pmetal.training.stopping import TIMEOUT, Stopper, StopRequested

logger = logging.getLogger(__name__)

_UNKNOWN_WHILE_LOADING = (
    *("dataset", "problems", "skipped_rows", "ranks", "memory_plan"),
    *("train_loss", "reward_mean", "held_out", "best_step", "best_score"),
)


def summary_of(job: Job, journal: Journal, stopper: Stopper) -> Summary:
    """`ok` is false until the run has ended well, since the launcher hides a rank's exit status."""
    done = journal.progress
    return {
        "ok": False,
        **job.facts(),
        "steps": done.step,
        "kernels": registry.choices(),
        "train_loss": done.loss_sum / done.step if done.step else None,
        "reward_mean": done.reward_sum / done.rewarded_steps if done.rewarded_steps else None,
        "held_out": _held_out(journal),
        "best_step": done.best_step,
        "best_score": done.best_score,
        "wall_s": stopper.elapsed,
    }


def conclude(job: Job, journal: Journal, stopper: Stopper, cause: BaseException | None) -> Summary:
    """`cause` is what ended the loop early."""
    stopped = stopper.reason if isinstance(cause, StopRequested) else None
    failure = job.world.fail(cause) if cause and (not stopped or job.world.is_lost()) else None
    try:
        journal.finish()
        if not failure:
            job.world.gather(None)  # no rank ends well unless the first has saved
    except PmetalError as error:
        if failure and job.folder and journal.saved.step < journal.step:
            logger.warning("Step %d could not be saved. %s", journal.step, error)
        failure = failure or job.world.fail(error)

    summary = summary_of(job, journal, stopper)
    if failure:
        summary["error"] = str(failure) if isinstance(failure, PmetalError) else repr(failure)
    else:
        summary |= {"ok": stopped in (None, TIMEOUT)} | ({"stopped": stopped} if stopped else {})
    try:
        journal.end(summary)
    except RunError as error:
        failure = failure or error

    advice = _advice(job, journal.saved.step)
    if isinstance(failure, PmetalError):
        raise type(failure)(f"{failure} {advice}".strip()) from None
    if failure:  # a bug, which keeps its traceback
        failure.add_note(advice)
        raise failure
    return _stop(summary, stopped, advice) if stopped else summary


def stopped_early(settings: TrainingSettings, folder: Path | None, stopper: Stopper) -> Summary:
    """Before the run had touched its folder."""
    summary: Summary = {
        "ok": True,
        "method": getattr(settings, "algorithm", "sft"),
        "model": settings.model,
        "device": device.name(),
        "kernels": {},
        **dict.fromkeys(_UNKNOWN_WHILE_LOADING),
        "output": str(folder) if folder else None,
        "steps": newest_step(folder) if folder and settings.resume else 0,
        "wall_s": stopper.elapsed,
        "stopped": stopper.reason,
    }
    return _stop(summary, str(stopper.reason), "The run was still loading, and wrote nothing.")


def _held_out(journal: Journal) -> Summary | None:
    done = journal.progress
    if done.first_score is None or done.last_score is None:
        return None
    scores = {"before": done.first_score, "after": done.last_score}
    return {"metric": done.score_name, **scores, "step": done.evaluated_step}


def _stop(summary: Summary, reason: str, advice: str) -> Summary:
    if reason != TIMEOUT:
        raise Interrupted(f"{reason}. {advice}".strip()) from None
    logger.info("The time is up. %s", advice)
    return summary


def _advice(job: Job, saved_step: int) -> str:
    if job.folder is None:
        return ""
    saved = f"Step {saved_step} is saved." if saved_step else "No step is saved yet."
    if job.world.size > 1:  # the others have no `config.toml` to read
        flags = shlex.join(["--resume", "-o", str(job.folder)])
        return f"{saved} To go on, launch the same command with {flags}"
    command = shlex.join(["pmetal", job.settings.command, "--resume", "-o", str(job.folder)])
    return f"{saved} To go on: {command}"
