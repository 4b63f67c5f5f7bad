"""What differs between `pmetal grpo` and `pmetal train`: rows, teacher and objective."""

import contextlib
import functools
import logging
from typing import Protocol

from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.config.sections import EngineSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.distributed.world import World
from pmetal.engine.build import build_engine, check_draft_model
from pmetal.evaluation.evaluator import Evaluator
from pmetal.memory.plan import BatchShape, MemoryPlan
from pmetal.models.policy import Policy
from pmetal.objective.presets import Algorithm
from pmetal.ops.noise import key_of
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer, choose_rewards
from pmetal.rollout.collector import Collector
from pmetal.rollout.source import DatasetSource, GroupSource
from pmetal.training.demonstrations import IMITATION, Demonstrations
from pmetal.training.experience import Experience
from pmetal.training.held_out import HeldOut, has_gold
from pmetal.training.lesson import Teacher
from pmetal.training.preflight import (
    ModelFiles,
    likely_longest,
    prompt_size,
    spread,
    usable_rows,
)

logger = logging.getLogger(__name__)


class Course(Protocol):
    """Making one is the preflight of its rows and rewards. It loads no weights."""

    algorithm: Algorithm
    temperature: float
    model: ModelFiles
    dataset: Dataset
    work: BatchShape

    @property
    def method(self) -> str: ...

    def preview(self) -> tuple[str, list[int]]:
        """For `--dry-run`: the first prompt, and the lengths of some."""

    def begin(
        self, policy: Policy, plan: MemoryPlan, world: World, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]: ...


class Reinforcement:
    def __init__(self, settings: GrpoSettings, stack: contextlib.ExitStack) -> None:
        self.method, self.algorithm = settings.algorithm, settings.objective
        self.temperature = settings.temperature
        self._settings = settings
        dataset = load_dataset(settings)
        self._scorer = stack.enter_context(scorer_for(settings, has_gold(dataset.problems)))
        self.model = ModelFiles.find(settings)
        check_draft_model(self.model.chat, settings, settings)
        self.dataset = usable_rows(dataset, self.model, self._scorer)
        self._held_out = HeldOut.of(settings, self.model, self.dataset, self._scorer, stack)
        self.work = BatchShape(
            _longest_prompt(self.model, self.dataset, self._held_out),
            settings.max_completion_length,
            settings.num_generations,
            settings.prompts_per_step,
        )

    def preview(self) -> tuple[str, list[int]]:
        return _preview(self.model, self.dataset)

    def begin(
        self, policy: Policy, plan: MemoryPlan, world: World, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]:
        settings, chat = self._settings, self.model.chat
        engine = build_engine(policy, chat, settings, settings, plan.rollout)
        sample = functools.partial(DatasetSource, chat=chat, engine=engine, settings=settings)
        key = key_of(settings.seed, "train")
        source = sample(self.dataset.problems, group_size=settings.num_generations, key=key)
        teacher = experience_of(source, self._scorer, settings, world, total_steps)
        held_out = self._held_out
        return teacher, held_out.evaluator(sample, world, total_steps) if held_out else None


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
        self._held_out = HeldOut.of(settings, self.model, self.dataset, None, stack)

        def reply_size(problem: Problem) -> float:  # a row with no reply comes first, and fails
            reply = problem.reply or problem.gold
            return len(reply) + len(problem.thinking or "") if reply else float("inf")

        wordiest = likely_longest(self.dataset.problems, reply_size)
        longest = max(len(self.model.chat.reply_ids(problem)) for problem in wordiest)
        longest = max(longest, settings.max_completion_length if self._held_out else 0)
        prompt = _longest_prompt(self.model, self.dataset, self._held_out)
        self.work = BatchShape(prompt, longest, 1, settings.prompts_per_step)

    def preview(self) -> tuple[str, list[int]]:
        return _preview(self.model, self.dataset)

    def begin(
        self, policy: Policy, plan: MemoryPlan, world: World, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]:
        settings, chat = self._settings, self.model.chat
        teacher = Demonstrations(
            self.dataset.problems, chat, settings.prompts_per_step, settings.seed
        )
        if not self._held_out:
            return teacher, None
        engine = build_engine(policy, chat, settings, EngineSettings(), plan.rollout)
        sample = functools.partial(DatasetSource, chat=chat, engine=engine, settings=settings)
        return teacher, self._held_out.evaluator(sample, world, total_steps)


def scorer_for(settings: GrpoSettings, has_gold: bool) -> Scorer:
    fraction = settings.objective.overlong_fraction
    rewards = choose_rewards(
        settings,
        has_gold=has_gold,
        reasoning=settings.reasoning_rewards,
        overlong=(settings.max_completion_length, fraction) if fraction else None,
        task=settings.task_url is not None,
    )
    return Scorer(rewards)


def experience_of(
    source: GroupSource, scorer: Scorer, settings: GrpoSettings, world: World, total_steps: int
) -> Experience:
    collector = Collector(source, scorer, world, total_steps)
    prompts = settings.prompts_per_step
    return Experience(collector, settings.objective, prompts, settings.lag, settings.seed)


def _preview(model: ModelFiles, dataset: Dataset) -> tuple[str, list[int]]:
    return model.chat.render(dataset.problems[0]).text, model.chat.lengths(spread(dataset.problems))


def _longest_prompt(model: ModelFiles, dataset: Dataset, held_out: HeldOut | None) -> int:
    problems = [*dataset.problems, *(held_out.problems if held_out else ())]
    return max(model.chat.lengths(likely_longest(problems, prompt_size)))
