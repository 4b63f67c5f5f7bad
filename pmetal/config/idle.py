"""Warns about a setting that was given, but has no effect under the other settings."""

import logging
from collections.abc import Iterable, Iterator

from pmetal.config.commands import TrainSettings
from pmetal.config.sections import (
    EpisodeSettings,
    ObjectiveSettings,
    RewardChoice,
    SamplingSettings,
    Section,
    TaskSettings,
    WeightSettings,
    flag,
)
from pmetal.objective.presets import PRESETS

logger = logging.getLogger(__name__)

# Each list of settings applies only if one of the settings in its key is on.
_NEEDS = {
    ("teacher",): ["teacher_weight"],
    ("vlm",): ["max_image_size"],
    ("async_rewards", "partial_rollouts"): ["max_policy_age"],
    ("speculative", "draft_model"): ["speculative_draft_tokens"],
    ("reward_model",): ["reward_model_weight", "reward_model_max_length", "reward_model_template"],
    ("task_url",): [n for n in TaskSettings.model_fields if n not in EpisodeSettings.model_fields],
    ("task_url", "tools", "environment"): list(EpisodeSettings.model_fields),
    ("tools", "environment"): ["tool_timeout", "tool_workers", "tool_wait"],
}
# Each list of settings applies only with one of the rewards in its key.
_NEEDS_REWARD = {
    ("exact",): ["gold_list"],
    ("json",): ["json_schema"],
    ("sql",): ["database_dir"],
    ("sql", "python_tests"): ["execution_timeout"],
    ("judge",): ["judge_url", "judge_model", "judge_rubric"],
}


def warn_of_idle(settings: Section) -> None:
    defaults = {name: field.default for name, field in type(settings).model_fields.items()}
    # A run's `config.toml` spells out its preset's parts, which nobody chose.
    preset = vars(PRESETS[settings.algorithm]) if isinstance(settings, ObjectiveSettings) else {}
    for names, why in _idle(settings):
        for name in (name for name in names if name in defaults):
            if getattr(settings, name) not in (defaults[name], preset.get(name, defaults[name])):
                logger.warning("%s has no effect %s.", flag(name), why)


def _idle(settings: Section) -> Iterator[tuple[Iterable[str], str]]:
    for switches, names in _NEEDS.items():
        if not any(getattr(settings, switch, None) for switch in switches):
            offered = [flag(switch) for switch in switches if hasattr(settings, switch)]
            yield names, f"without {' or '.join(offered)}"
    for rewards, names in _NEEDS_REWARD.items():
        if isinstance(settings, RewardChoice) and set(rewards).isdisjoint(
            settings.built_in_rewards
        ):
            yield names, f"without --reward {' or '.join(rewards)}"
    if isinstance(settings, WeightSettings) and settings.train_mode == "full":
        yield ["lora_r", "lora_alpha", "lora_dropout", "lora_targets"], "with --train-mode full"
    if isinstance(settings, ObjectiveSettings) and settings.objective.updates_per_step == 1:
        yield ["epsilon", "epsilon_high", "ratio_level"], "with --updates-per-step 1"
    if getattr(settings, "teacher", None):
        yield ["dynamic_sampling"], "with --teacher, for which every group counts"
    if isinstance(settings, TrainSettings) and not settings.has_eval_rows:
        sampling = [n for n in SamplingSettings.model_fields if n != "max_completion_length"]
        yield sampling, "without --eval-dataset"
