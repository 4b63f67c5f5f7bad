"""Finds the checkpoint to resume from, and sends it to every rank."""

import logging
from pathlib import Path

from pmetal.checkpoints.folder import RESULT_FILES
from pmetal.checkpoints.state import SavedState
from pmetal.checkpoints.store import Checkpoint, load_checkpoint
from pmetal.distributed.world import World
from pmetal.errors import InputError

logger = logging.getLogger(__name__)


def find_checkpoint(folder: Path | None, world: World) -> Checkpoint | None:
    """Returns rank 0's newest checkpoint on every rank, or None if it has none."""
    found = _newest_whole(folder) if folder else None
    if world.size == 1:
        return found
    if not (
        head := world.gather(
            found and [found.step, found.state.model_dump(mode="json"), [*found.tensors]]
        )[0]
    ):
        return None
    step, state, files = head
    tensors = {name: world.broadcast(found.tensors[name] if found else {}) for name in files}
    return Checkpoint(step, SavedState(**state), tensors)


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
