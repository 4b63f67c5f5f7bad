"""What differs between `pmetal grpo` and `pmetal train`: rows, teacher and objective."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Protocol

from pmetal.config.commands import GrpoSettings, TrainingSettings, TrainSettings
from pmetal.config.sections import EngineSettings, RewardSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.errors import InputError
from pmetal.models.policy import Policy
from pmetal.objective.presets import Algorithm
from pmetal.ops.noise import key_of
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer, choose_rewards
from pmetal.rollout.assembly import build_engine, check_draft_model
from pmetal.rollout.source import DatasetSource
from pmetal.training.collector import Collector
from pmetal.training.demonstrations import IMITATION, Demonstrations
from pmetal.training.evaluation import Evaluator
from pmetal.training.experience import Experience
from pmetal.training.lesson import Teacher
from pmetal.training.plan import Plan, Work
from pmetal.training.preflight import (
    ModelFiles,
    likely_longest,
    prompt_size,
    usable_rows,
    warn_of_overlap,
)
from pmetal.training.ranks import Ranks

logger = logging.getLogger(__name__)


class Course(Protocol):
    """Making one is the preflight of its rows and rewards. It loads no weights."""

    method: str
    algorithm: Algorithm
    temperature: float
    model: ModelFiles
    dataset: Dataset
    work: Work

    def begin(
        self, policy: Policy, plan: Plan, ranks: Ranks, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]: ...


class Reinforcement:
    def __init__(self, settings: GrpoSettings, stack: contextlib.ExitStack) -> None:
        self.method, self.algorithm = settings.algorithm, settings.objective
        self.temperature = settings.temperature
        self._settings = settings
        dataset = load_dataset(settings)
        fraction = self.algorithm.overlong_fraction
        rewards = choose_rewards(
            settings,
            has_gold=_has_gold(dataset.problems),
            reasoning=settings.reasoning_rewards,
            overlong=(settings.max_completion_length, fraction) if fraction else None,
        )
        self._scorer = stack.enter_context(Scorer(rewards))
        self.model = ModelFiles.find(settings)
        check_draft_model(self.model.chat, settings, settings)
        self.dataset = usable_rows(dataset, self.model, self._scorer)
        self._held_out = _HeldOut.of(settings, self.model, self.dataset, self._scorer, stack)
        self.work = Work(
            _longest_prompt(self.model, self.dataset, self._held_out),
            settings.max_completion_length,
            settings.num_generations,
            settings.prompts_per_step,
        )

    def begin(
        self, policy: Policy, plan: Plan, ranks: Ranks, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]:
        settings, chat = self._settings, self.model.chat
        engine = build_engine(policy, chat, settings, settings, plan.rollout)
        sample = functools.partial(DatasetSource, chat=chat, engine=engine, settings=settings)
        key = key_of(settings.seed, "train")
        source = sample(self.dataset.problems, group_size=settings.num_generations, key=key)
        collector = Collector(source, self._scorer, ranks, total_steps)
        teacher = Experience(
            collector, self.algorithm, settings.prompts_per_step, settings.lag, settings.seed
        )
        held_out = self._held_out
        return teacher, held_out.evaluator(sample, ranks, total_steps) if held_out else None


class Imitation:
    method, algorithm, temperature = "sft", IMITATION, 1.0

    def __init__(self, settings: TrainSettings, stack: contextlib.ExitStack) -> None:
        self._settings = settings
        dataset = load_dataset(settings)
        if settings.thinking is None and any(problem.thinking for problem in dataset.problems):
            logger.info("The rows have thinking, so prompts are those of --reasoning-rewards.")
            settings = settings.model_copy(update={"reasoning_rewards": True})
        self.model = ModelFiles.find(settings)
        self.dataset = usable_rows(dataset, self.model, None)
        self._held_out = _HeldOut.of(settings, self.model, self.dataset, None, stack)

        def reply_size(problem: Problem) -> float:  # a row with no reply comes first, and fails
            reply = problem.reply or problem.gold
            return len(reply) + len(problem.thinking or "") if reply else float("inf")

        wordiest = likely_longest(self.dataset.problems, reply_size)
        longest = max(len(self.model.chat.reply_ids(problem)) for problem in wordiest)
        longest = max(longest, settings.max_completion_length if self._held_out else 0)
        prompt = _longest_prompt(self.model, self.dataset, self._held_out)
        self.work = Work(prompt, longest, 1, settings.prompts_per_step)

    def begin(
        self, policy: Policy, plan: Plan, ranks: Ranks, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]:
        settings, chat = self._settings, self.model.chat
        teacher = Demonstrations(
            self.dataset.problems, chat, settings.prompts_per_step, settings.seed
        )
        if not self._held_out:
            return teacher, None
        engine = build_engine(policy, chat, settings, EngineSettings(), plan.rollout)
        sample = functools.partial(DatasetSource, chat=chat, engine=engine, settings=settings)
        return teacher, self._held_out.evaluator(sample, ranks, total_steps)


class _HeldOut:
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
    ) -> "_HeldOut | None":
        if settings.eval_dataset is None:
            return None
        dataset = load_dataset(settings, held_out=settings.eval_dataset)
        grader = None
        is_graded = scorer and any(reward.name == "accuracy" for reward in scorer.rewards)
        if _has_gold(dataset.problems) and not is_graded:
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
        self, sample: "functools.partial[DatasetSource]", ranks: Ranks, total_steps: int
    ) -> Evaluator:
        source = sample(self.problems, group_size=1, key=key_of(self._settings.seed, "eval"))
        every = self._settings.eval_every
        return Evaluator(source, self._scorer, self._grader, ranks, every, total_steps)


def _has_gold(problems: Sequence[Problem]) -> bool:
    return any(problem.gold is not None for problem in problems)


def _longest_prompt(model: ModelFiles, dataset: Dataset, held_out: _HeldOut | None) -> int:
    problems = [*dataset.problems, *(held_out.problems if held_out else ())]
    return max(model.chat.lengths(likely_longest(problems, prompt_size)))
