"""Reinforcement learning in which a task app owns the problems and the reward."""

import contextlib
import logging

from pmetal.config.commands import GrpoSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.build import build_engine, check_draft_model
from pmetal.evaluation.evaluator import Evaluator
from pmetal.memory.plan import BatchShape, MemoryPlan
from pmetal.models.policy import Policy
from pmetal.ops.noise import key_of
from pmetal.rollout.task_app.source import Seeds, TaskApp, TaskSource
from pmetal.training.course import experience_of, scorer_for
from pmetal.training.lesson import Teacher
from pmetal.training.preflight import ModelFiles

logger = logging.getLogger(__name__)


class TaskCourse:
    def __init__(self, settings: GrpoSettings, world: World, stack: contextlib.ExitStack) -> None:
        self.method, self.algorithm = settings.algorithm, settings.objective
        self.temperature = settings.temperature
        self._settings = settings
        self._app = TaskApp(settings, world.rank, world.size, stack)
        seeds = settings.training_seeds
        which = f"Seeds {seeds.start} to {seeds.stop - 1} of {settings.task_env or 'the app'}"
        # The address is no part of the fingerprint: an app may have moved before a resume.
        self.dataset = Dataset(Seeds(seeds), self._app.url, f"{which}.", fingerprint=which)
        logger.info("%s is up. %s are the problems.", self._app.url, which)
        self._scorer = stack.enter_context(scorer_for(settings, has_gold=False))
        self._scorer.check(self.dataset.problems[:1])
        self.model = ModelFiles.find(settings)
        check_draft_model(self.model.chat, settings, settings)
        self._app.listen(self.model.chat)
        self.work = BatchShape(
            settings.max_seq_len,
            settings.max_completion_length,
            settings.num_generations,
            settings.prompts_per_step,
        )

    def preview(self) -> tuple[str, list[int]]:
        prompt = self._app.first_prompt(self._settings.training_seeds[0], self.model.chat)
        return prompt.text, [len(prompt.ids)]

    def begin(
        self, policy: Policy, plan: MemoryPlan, world: World, total_steps: int
    ) -> tuple[Teacher, Evaluator | None]:
        settings, chat = self._settings, self.model.chat
        shared = (
            self._app,
            chat,
            AsyncEngine(build_engine(policy, chat, settings, settings, plan.rollout)),
        )
        size, key = settings.num_generations, key_of(settings.seed, "train")
        source = TaskSource(settings.training_seeds, "rl", *shared, size, key)
        teacher = experience_of(source, self._scorer, settings, world, total_steps)
        if not (settings.eval_every or settings.task_eval_seeds):
            return teacher, None
        key = key_of(settings.seed, "eval")
        held_out = TaskSource(settings.held_out_seeds, "eval", *shared, 1, key)
        every = settings.eval_every
        return teacher, Evaluator(held_out, self._scorer, None, world, every, total_steps)
