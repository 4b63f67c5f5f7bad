"""Checks that a checkpoint belongs to the run that is about to resume from it."""

import logging

from pmetal.checkpoints.store import Checkpoint
from pmetal.config.commands import InputSettings
from pmetal.config.resolve import to_plain
from pmetal.config.sections import flag
from pmetal.errors import InputError

logger = logging.getLogger(__name__)

_REMEDY = "or start a new run with another -o."
# The saved tensors, stream and waiting groups mean nothing under other values.
_FIXED = {"train_mode", "lora_r", "lora_alpha", "lora_targets", "seed", "vlm", "algorithm"}
_UNREMARKABLE = {"model", "dataset", "adapter", "max_steps", "epochs", "checkpoint_every"}


def check_settings(checkpoint: Checkpoint, settings: InputSettings) -> None:
    if (earlier := checkpoint.state.command) != settings.command:
        raise InputError(f"That is a run of `pmetal {earlier}`. Resume it with that, {_REMEDY}")
    if settings.adapter and "reference" not in checkpoint.tensors:
        raise InputError(f"The run did not start from an --adapter. Drop it, {_REMEDY}")
    then, now = checkpoint.state.settings, to_plain(settings)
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
    if getattr(checkpoint.state, part) != fingerprint:
        then = checkpoint.state.settings
        raise InputError(
            f"The {part} has changed since the checkpoint, which was trained on "
            f"{then.get(part) or then.get('task_url')} as it was then. Restore that, {_REMEDY}"
        )
