"""Finding the checkpoint to go on from, and checking that it belongs to this run."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmetal.config.resolve import flag
from pmetal.errors import InputError
from pmetal.training.checkpoint import Checkpoint, load_checkpoint
from pmetal.training.folder import RESULT_FILES
from pmetal.training.journal import Progress
from pmetal.training.optimiser import OptimiserState
from pmetal.training.ranks import Ranks

logger = logging.getLogger(__name__)

# Settings that give the saved tensors their meaning.
_FIXED = ("train_mode", "lora_r", "lora_alpha", "lora_targets", "seed", "vlm")
_FREE = {"model", "dataset", "adapter", "max_steps", "epochs", "checkpoint_every"}


def find_checkpoint(folder: Path) -> Checkpoint | None:
    if checkpoint := load_checkpoint(folder):
        return checkpoint
    if any((folder / name).exists() for name in RESULT_FILES):
        raise InputError(
            f"{folder} has trained weights but no checkpoint. Go on from them with "
            f"--adapter {folder} and another -o, or start again with --overwrite."
        )
    logger.info("%s has no checkpoint yet, so the run starts from its first step.", folder)
    return None


def send_out(checkpoint: Checkpoint | None, ranks: Ranks) -> Checkpoint | None:
    """The first rank's, on every rank."""
    if ranks.size == 1:
        return checkpoint
    own = dict(checkpoint.files()) if checkpoint else {}
    files = {name: ranks.gather_bytes(own.get(name, b""))[0] for name in ranks.gather([*own])[0]}
    return Checkpoint.from_files(files) if files else None


def check_same_run(checkpoint: Checkpoint, identity: Mapping[str, Any]) -> None:
    """`identity` has the command, the fingerprints of the model and dataset, and the settings."""
    then, now = checkpoint.state["settings"], identity["settings"]
    remedy = "or start a new run with another -o."
    if (command := checkpoint.state["command"]) != identity["command"]:
        raise InputError(f"That is a run of `pmetal {command}`. Resume it with that, {remedy}")
    for part in ("model", "dataset"):
        if checkpoint.state[part] != identity[part]:
            raise InputError(
                f"The {part} has changed since the checkpoint, which was trained on "
                f"{then.get(part) or then.get('task_url')} as it was then. Restore that, {remedy}"
            )
    for name in sorted((then.keys() & now.keys() | set(_FIXED)) - _FREE):
        if (old := then.get(name)) != (new := now.get(name)):
            if name in _FIXED:
                raise InputError(f"{flag(name)} was {old} and is now {new}. Set it back, {remedy}")
            logger.warning("%s was %s, and from here on is %s.", flag(name), old, new)


def saved_progress(checkpoint: Checkpoint) -> Progress:
    progress = Progress(**checkpoint.state["progress"])
    return progress if progress.step else replace(progress, evaluated_step=None)  # logs restart


def saved_optimiser(checkpoint: Checkpoint) -> OptimiserState:
    weights, m, v = (checkpoint.tensors[name] for name in ("weights", "m", "v"))
    return OptimiserState(weights, m, v, checkpoint.state["updates"])
