"""The rows of `--eval-dataset`, and the rewards that judge them."""

import contextlib
import functools
from collections.abc import Sequence

from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import RewardSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.evaluation.evaluator import Evaluator
from pmetal.ops.noise import key_of
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer, choose_rewards
from pmetal.rollout.source import DatasetSource
from pmetal.training.preflight import ModelFiles, usable_rows, warn_of_overlap


class HeldOut:
    def __init__(
        self, settings: TrainingSettings, dataset: Dataset, scorer: Scorer, grader: Scorer | None
    ) -> None:
        self.problems = dataset.problems
        self._settings, self._scorer, self._grader = settings, scorer, grader

    @classmethod
    def of(
        cls,
        settings: TrainingSettings,
        model: ModelFiles,
        training: Dataset,
        scorer: Scorer | None,
        stack: contextlib.ExitStack,
    ) -> "HeldOut | None":
        if settings.eval_dataset is None:
            return None
        dataset = load_dataset(settings, held_out=settings.eval_dataset)
        grader = None
        is_graded = scorer and any(reward.name == "accuracy" for reward in scorer.rewards)
        if has_gold(dataset.problems) and not is_graded:
            grader = stack.enter_context(Scorer(choose_rewards(RewardSettings(), has_gold=True)))
        if not (judge := scorer or grader):
            raise InputError(
                f"{dataset.name} has no gold answers to evaluate by. Name them with "
                "--response-column, or drop --eval-dataset."
            )
        dataset = usable_rows(dataset, model, judge)
        warn_of_overlap(training.problems, dataset.problems)
        return cls(settings, dataset, judge, grader if scorer else None)

    def evaluator(
        self, sample: "functools.partial[DatasetSource]", world: World, total_steps: int
    ) -> Evaluator:
        source = sample(self.problems, group_size=1, key=key_of(self._settings.seed, "eval"))
        every = self._settings.eval_every
        return Evaluator(source, self._scorer, self._grader, world, every, total_steps)


def has_gold(problems: Sequence[Problem]) -> bool:
    return any(problem.gold is not None for problem in problems)
