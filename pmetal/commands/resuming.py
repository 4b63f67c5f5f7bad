"""Checks that a checkpoint belongs to the run that is about to resume from it."""

import logging

from pmetal.checkpoints.store import Checkpoint
from pmetal.commands import fingerprints
from pmetal.commands.migration import MIGRATED_SETTINGS, is_format_1
from pmetal.commands.prepared import PreparedRun
from pmetal.config.commands import TrainingSettings
from pmetal.config.resolve import to_plain
from pmetal.config.sections import flag
from pmetal.errors import InputError

logger = logging.getLogger(__name__)

_REMEDY = "or start a new run with another -o."
# The checkpoint's tensors, problem order and groups are valid only under these settings.
_FIXED = {
    *("train_mode", "lora_r", "lora_alpha", "lora_targets"),
    *("seed", "vlm", "algorithm", "eval_fraction"),
}
_UNREMARKABLE = {
    "model",
    "dataset",
    "adapter",
    "max_steps",
    "epochs",
    "checkpoint_every",
    "checkpoint_minutes",
    "trust_remote_code",
}


def check_run(checkpoint: Checkpoint, run: PreparedRun) -> None:
    """Compares all but the model's weights, which may not have been downloaded yet."""
    _check_settings(checkpoint, run.settings)
    state, chat = checkpoint.state, run.model.chat
    if state.record is None:
        return
    check_content(checkpoint, "dataset", run.dataset.fingerprint)
    if state.tokenizer != fingerprints.of_tokenizer(chat):
        raise InputError(
            f"The model's tokenizer has changed since the checkpoint. Restore it, {_REMEDY}"
        )
    is_same_flag = state.settings.get("chat_template") == to_plain(run.settings).get(
        "chat_template"
    )
    if is_same_flag and state.record.template != chat.template_source:
        raise InputError(
            "The chat template has changed since the checkpoint. Restore it from the run's "
            f"training.json, {_REMEDY}"
        )
    for name, fingerprint in run.reward_fingerprints.items():
        if state.rewards.get(name, fingerprint) != fingerprint:
            logger.warning("%s has changed since the checkpoint. The run goes on with it.", name)


def _check_settings(checkpoint: Checkpoint, settings: TrainingSettings) -> None:
    if (earlier := checkpoint.state.command) != settings.command:
        raise InputError(f"That is a run of `pmetal {earlier}`. Resume it with that, {_REMEDY}")
    if settings.adapter and "reference" not in checkpoint.tensors:
        raise InputError(f"The run did not start from an --adapter. Drop it, {_REMEDY}")
    then, now = checkpoint.state.settings, to_plain(settings)
    fields = type(settings).model_fields
    ignored = _UNREMARKABLE | (MIGRATED_SETTINGS if is_format_1(checkpoint) else set())
    # A setting that was not saved was unset, or is newer than the checkpoint.
    changes = [
        (name, old, new)
        for name in sorted(fields.keys() & (then.keys() | now.keys()) - ignored)
        if (old := then.get(name, fields[name].default)) != (new := now.get(name))
    ]
    for name, old, new in changes:
        if name in _FIXED:
            raise InputError(f"{flag(name)} was {old} and is now {new}. Set it back, {_REMEDY}")
    for name, old, new in changes:
        logger.warning("%s was %s, and from here on is %s.", flag(name), old, new)


def check_content(checkpoint: Checkpoint, part: str, fingerprint: str) -> None:
    """Refuses a "model" or "dataset" whose content has changed. It may have moved."""
    if getattr(checkpoint.state, part) != fingerprint:
        then = checkpoint.state.settings
        raise InputError(
            f"The {part} has changed since the checkpoint, which was trained on "
            f"{then.get(part) or then.get('task_url')} as it was then. Restore that, {_REMEDY}"
        )
