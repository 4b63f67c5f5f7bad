"""Lets a run of format 1 resume, with its own settings, under the current code."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pmetal.checkpoints.store import Checkpoint
from pmetal.commands.inputs import has_gold
from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import flag
from pmetal.models.chat import ASK_FOR_BOX
from pmetal.records import Problem

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=TrainingSettings)

MIGRATED_SETTINGS = {"system_prompt", "reward", "reward_messages"}


def is_format_1(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and checkpoint.state.record is None


def migrate_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Has the groups that were sampled ahead scored again, since the grader has changed."""
    logger.warning(
        "This run is of format 1. It goes on with its weights, optimiser and settings, under code "
        "that reads some rows and grades some answers differently: see CHANGELOG.md. Its dataset "
        "cannot be checked for changes this once, and `best/` is chosen afresh."
    )
    source = checkpoint.state.step_source
    unscored = [
        later | {"groups": [group | {"scores": []} for group in later["groups"]]}
        for later in source.get("buffer", ())
    ]
    state = checkpoint.state.model_copy(update={"step_source": source | {"buffer": unscored}})
    return replace(checkpoint, state=state)


def migrate_settings(settings: S, problems: Sequence[Problem]) -> S:
    """Writes down the defaults of format 1 that applied to this run, and have changed since."""
    changes: dict[str, Any] = {}
    if settings.system_prompt is None and settings.chat_template != "none" and has_gold(problems):
        changes["system_prompt"] = ASK_FOR_BOX
    if rewards := getattr(settings, "reward", None):
        if any(problem.system for problem in problems) and any(":" in str(r) for r in rewards):
            changes["reward_messages"] = True
    elif rewards == [] and not has_gold(problems) and not getattr(settings, "reward_model", None):
        changes["reward"] = ["format@0.2", "repetition@0.2"]
    for name, value in changes.items():
        items = value if isinstance(value, list) else [value]
        words = [word for item in items for word in (flag(name), item) if word is not True]
        logger.warning(
            "The default has changed, so %s is now among the run's settings.", shlex.join(words)
        )
    return settings.model_copy(update=changes)
