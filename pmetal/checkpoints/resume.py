"""Finding the checkpoint to go on from, and checking that it belongs to this run."""

import logging
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from pmetal.checkpoints.folder import RESULT_FILES
from pmetal.checkpoints.store import Checkpoint, load_checkpoint
from pmetal.config.commands import InputSettings
from pmetal.config.resolve import to_plain
from pmetal.config.sections import flag
from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.models.adapter import Adapter
from pmetal.training.journal import Progress
from pmetal.training.optimiser import OptimiserState

logger = logging.getLogger(__name__)

_REMEDY = "or start a new run with another -o."
# The saved tensors, stream and waiting groups mean nothing under other values.
_FIXED = {"train_mode", "lora_r", "lora_alpha", "lora_targets", "seed", "vlm", "algorithm"}
_UNREMARKABLE = {"model", "dataset", "adapter", "max_steps", "epochs", "checkpoint_every"}


def find_checkpoint(folder: Path | None, world: World) -> Checkpoint | None:
    """The first rank's, on every rank."""
    found = _newest_whole(folder) if folder else None
    if world.size == 1:
        return found
    if not (head := world.gather(found and [found.step, found.state, [*found.tensors]])[0]):
        return None
    step, state, files = head
    tensors = {name: world.broadcast(found.tensors[name] if found else {}) for name in files}
    return Checkpoint(step, state, tensors)


def check_settings(checkpoint: Checkpoint, command: str, settings: InputSettings) -> None:
    if (earlier := checkpoint.state["command"]) != command:
        raise InputError(f"That is a run of `pmetal {earlier}`. Resume it with that, {_REMEDY}")
    if settings.adapter and "reference" not in checkpoint.tensors:
        raise InputError(f"The run did not start from an --adapter. Drop it, {_REMEDY}")
    then, now = checkpoint.state["settings"], to_plain(settings)
    fields = type(settings).model_fields
    # A setting that was not saved was unset, or is newer than the checkpoint.
    changes = [
        (name, old, new)
        for name in sorted(fields.keys() & (then.keys() | now.keys()) - _UNREMARKABLE)
        if (old := then.get(name, fields[name].default)) != (new := now.get(name))
    ]
    for name, old, new in changes:
        if name in _FIXED:
            raise InputError(f"{flag(name)} was {old} and is now {new}. Set it back, {_REMEDY}")
    for name, old, new in changes:
        logger.warning("%s was %s, and from here on is %s.", flag(name), old, new)


def check_content(checkpoint: Checkpoint, part: str, fingerprint: str) -> None:
    """`part` is the model or the dataset. Either may have moved."""
    if checkpoint.state[part] != fingerprint:
        then = checkpoint.state["settings"]
        raise InputError(
            f"The {part} has changed since the checkpoint, which was trained on "
            f"{then.get(part) or then.get('task_url')} as it was then. Restore that, {_REMEDY}"
        )


def saved_optimiser(checkpoint: Checkpoint) -> OptimiserState:
    weights, m, v = (checkpoint.tensors[name] for name in ("weights", "m", "v"))
    mx.eval(weights, m, v)
    return OptimiserState(weights, m, v, checkpoint.state["updates"])


def saved_progress(checkpoint: Checkpoint, held_out: str | None) -> Progress:
    """`held_out` is the digest of the rows that are evaluated now."""
    progress = Progress(**checkpoint.state["progress"])
    if checkpoint.state.get("held_out", held_out) == held_out:
        return progress
    return replace(progress, best_step=None, best_score=None, first_score=None)


def saved_start(checkpoint: Checkpoint) -> Adapter | None:
    """The adapter that the run started from, whatever has become of its folder."""
    weights = checkpoint.tensors.get("reference")
    return Adapter(weights, checkpoint.state["lora_scale"]) if weights else None


def _newest_whole(folder: Path) -> Checkpoint | None:
    if checkpoint := load_checkpoint(folder):
        logger.info("Resuming %s after step %d.", folder, checkpoint.step)
        return checkpoint
    if any((folder / name).exists() for name in RESULT_FILES):
        raise InputError(
            f"{folder} has trained weights but no checkpoint. Give it as --adapter (or, if it "
            "trained every weight, as --model) with another -o, or start again with --overwrite."
        )
    logger.info("%s has no checkpoint yet, so the run starts from its first step.", folder)
    return None
