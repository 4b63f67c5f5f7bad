"""The held-out problems of a training run, and the rewards that score them."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pmetal.commands.inputs import has_gold, read_rows, usable_rows, warn_of_overlap
from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import RewardSettings, SamplingSettings
from pmetal.data.dataset import Dataset
from pmetal.engine.engine import Engine
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.ops.noise import key_of
from pmetal.records import Problem
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import DatasetSource, GroupSource


@dataclass(frozen=True)
class EvalSet:
    problems: Sequence[Problem]
    make_source: Callable[[Engine], GroupSource]
    scorer: Scorer
    grader: Scorer | None = None  # for `accuracy`, where that is not among the run's rewards


def read_eval_set(
    settings: TrainingSettings,
    chat: Chat,
    training: Dataset,
    scorer: Scorer | None,
    stack: contextlib.ExitStack,
) -> EvalSet | None:
    if settings.eval_dataset is None:
        return None
    dataset, grader = read_rows(settings, held_out=settings.eval_dataset), None
    is_graded = scorer and any(reward.name == "accuracy" for reward in scorer.rewards)
    if has_gold(dataset.problems) and not is_graded:
        grader = stack.enter_context(Scorer(choose_rewards(RewardSettings(), has_gold=True)))
    if not (judge := scorer or grader):
        raise InputError(
            f"{dataset.name} has no gold answers to evaluate by. Name them with "
            "--response-column, or drop --eval-dataset."
        )
    problems = usable_rows(dataset, settings, chat, judge).problems
    warn_of_overlap(training.problems, problems)
    sampling, key = settings.section(SamplingSettings), key_of(settings.seed, "eval")

    def make_source(engine: Engine) -> GroupSource:
        return DatasetSource(problems, chat, engine, sampling, 1, key)

    return EvalSet(problems, make_source, judge, grader if scorer else None)
