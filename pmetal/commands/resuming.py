"""Checks that a checkpoint belongs to the run that resumes, and which of its scores still hold."""

import logging
from pathlib import PurePath
from typing import Any

from pmetal.checkpoints.state import SavedState, TrainerState
from pmetal.checkpoints.store import Checkpoint
from pmetal.commands import fingerprints
from pmetal.commands.migration import MIGRATED_SETTINGS, is_format_1
from pmetal.commands.prepared import PreparedRun
from pmetal.config.commands import TrainingSettings
from pmetal.config.resolve import to_plain
from pmetal.config.sections import RewardSettings, SamplingSettings, flag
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


def comparable_state(then: SavedState, now: SavedState) -> TrainerState:
    """Returns the saved state, less the scores that later ones cannot be compared with."""
    state = then.trainer
    if then.eval_set != now.eval_set:
        if state.best_step is not None:
            logger.warning(
                "The held-out rows or their measure have changed: `best/` is chosen afresh, and "
                "the verdict cannot use them."
            )
        state = state.without_held_out_scores()
    if then.scoring != now.scoring and state.first_draws:
        logger.warning(
            "The prompts, sampling or rewards have changed, so the verdict leaves out the "
            "training problems up to step %d.",
            state.step,
        )
        state = state.without_training_scores()
    return state


def scoring_fingerprint(run: PreparedRun) -> str:
    """Covers all that a training problem's score depends on, besides the weights."""
    chosen = to_plain(run.settings.section(RewardSettings))
    names = [PurePath(spec).name for spec in chosen["reward"]]
    return fingerprints.digest(names, *_reward_options(run), *_sampling(run))


def held_out_fingerprint(run: PreparedRun) -> str | None:
    """Covers the held-out rows, and all that their scores depend on besides the weights."""
    if not (held_out := run.eval_set):
        return None
    rewards: Any = None
    if held_out.measure == "reward":
        weights = [(reward.name, reward.weight) for reward in held_out.scorer.task_rewards]
        rewards = (weights, *_reward_options(run))
    return fingerprints.digest(held_out.fingerprint, held_out.measure, rewards, *_sampling(run))


def _reward_options(run: PreparedRun) -> tuple[Any, ...]:
    own = run.settings.section(RewardSettings)
    options = [own.reward_model_template, own.reward_messages]
    options += filter(None, [own.gold_list, own.judge_model])
    return options, sorted(run.reward_fingerprints.values())


def _sampling(run: PreparedRun) -> tuple[Any, ...]:
    chat = run.model.chat
    prompt = chat.settings.system_prompt, chat.settings.reasoning_rewards, chat.settings.thinks
    return run.settings.section(SamplingSettings).model_dump(), prompt, chat.template_source
