"""However a run ends, it saves what it can, writes its summary, and says how to go on."""

import logging
import shlex
from pathlib import Path
from typing import Any

from pmetal.checkpoints.state import TrainerState
from pmetal.checkpoints.store import newest_step
from pmetal.config.commands import TrainingSettings
from pmetal.errors import Interrupted, PmetalError, RunError
from pmetal.ops import device, registry
from pmetal.training.loop import Loop
from pmetal.training.signals import TIMEOUT, Stopper, StopRequested

logger = logging.getLogger(__name__)

Summary = dict[str, Any]

_UNKNOWN_WHILE_LOADING = (
    *("dataset", "problems", "skipped_rows", "ranks", "memory_plan"),
    *("train_loss", "reward_mean", "held_out", "best_step", "best_score"),
)


def summary_of(facts: Summary, loop: Loop) -> Summary:
    """`ok` is false until the run has ended well, since the launcher hides a rank's exit status."""
    done = loop.recorder.state
    return {
        "ok": False,
        **facts,
        "steps": done.step,
        "kernels": registry.choices(),
        "train_loss": done.loss_sum / done.step if done.step else None,
        "reward_mean": done.reward_sum / done.rewarded_steps if done.rewarded_steps else None,
        "held_out": _held_out(done),
        "best_step": done.best_step,
        "best_score": done.best_score,
        "wall_s": loop.stopper.elapsed,
    }


def conclude(command: str, facts: Summary, loop: Loop, cause: BaseException | None) -> Summary:
    """`cause` is what ended the loop early."""
    recorder, world, folder = loop.recorder, loop.updater.world, facts["output"]
    stopped = loop.stopper.reason if isinstance(cause, StopRequested) else None
    failure = world.fail(cause) if cause and (not stopped or world.is_lost()) else None
    try:
        recorder.finish()
        if not failure:
            world.gather(None)  # no rank ends well unless the first has saved
    except PmetalError as error:
        if failure and folder and recorder.saved.step < recorder.step:
            logger.warning("Step %d could not be saved. %s", recorder.step, error)
        failure = failure or world.fail(error)

    summary = summary_of(facts, loop)
    if failure:
        summary["error"] = str(failure) if isinstance(failure, PmetalError) else repr(failure)
    else:
        summary |= {"ok": stopped in (None, TIMEOUT)} | ({"stopped": stopped} if stopped else {})
    try:
        recorder.end(summary)
    except RunError as error:
        failure = failure or error

    advice = _advice(command, folder, world.size, recorder.saved.step)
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
        "method": settings.method,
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


def _held_out(done: TrainerState) -> Summary | None:
    if done.first_score is None or done.last_score is None:
        return None
    scores = {"before": done.first_score, "after": done.last_score}
    return {"metric": done.score_name, **scores, "step": done.evaluated_step}


def _stop(summary: Summary, reason: str, advice: str) -> Summary:
    if reason != TIMEOUT:
        raise Interrupted(f"{reason}. {advice}".strip()) from None
    logger.info("The time is up. %s", advice)
    return summary


def _advice(command: str, folder: str | None, ranks: int, saved_step: int) -> str:
    if folder is None:
        return ""
    saved = f"Step {saved_step} is saved." if saved_step else "No step is saved yet."
    if ranks > 1:  # the others have no `config.toml` to read
        flags = shlex.join(["--resume", "-o", folder])
        return f"{saved} To go on, launch the same command with {flags}"
    return f"{saved} To go on: {shlex.join(['pmetal', command, '--resume', '-o', folder])}"
