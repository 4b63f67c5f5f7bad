"""A training run whose inputs have been checked. Nothing has been loaded or written yet."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pmetal.checkpoints.store import Checkpoint
from pmetal.commands import fingerprints
from pmetal.commands.eval_set import EvalSet
from pmetal.commands.loading import Instruct, ModelFiles
from pmetal.commands.migration import is_format_1, migrate_settings
from pmetal.commands.teacher import TeacherFiles
from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import RewardSettings, ToolSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.memory.costs import BatchShape
from pmetal.models.adapter import Adapter
from pmetal.models.record import TrainingRecord
from pmetal.objective.presets import Algorithm
from pmetal.records import Problem
from pmetal.training.rollout_buffer import RolloutBuffer
from pmetal.training.sft import SupervisedExamples

S = TypeVar("S", bound=TrainingSettings)


@dataclass(frozen=True)
class RunStart:
    """Where a run starts from, which is known before its rows are read."""

    world: World
    stack: contextlib.ExitStack  # closes what the run opens, such as reward workers
    checkpoint: Checkpoint | None
    adapter: Adapter | None  # the one that the run first started from

    def migrated(self, settings: S, problems: Sequence[Problem]) -> S:
        return migrate_settings(settings, problems) if is_format_1(self.checkpoint) else settings

    def find_model(self, settings: TrainingSettings, instruction: Instruct) -> ModelFiles:
        """A resumed run keeps its instruction and date, whatever has become of its --adapter."""
        if not self.checkpoint:
            return ModelFiles.find(settings, instruction)
        record = self.checkpoint.state.record or TrainingRecord(model=settings.model)
        # A template that is the model's own is read again, so that a change to it shows.
        template = record.template if self.adapter else None
        return ModelFiles.find(settings, record=record.model_copy(update={"template": template}))


@dataclass(frozen=True)
class PreparedRun:
    """`pmetal grpo` and `pmetal train` differ only in how they fill this in."""

    settings: TrainingSettings
    model: ModelFiles
    dataset: Dataset
    eval_set: EvalSet | None
    batch: BatchShape
    algorithm: Algorithm
    temperature: float  # at which the loss computes log-probs
    # Given the engine and the run's total steps, makes what supplies each step's data.
    make_source: Callable[[Engine, int], RolloutBuffer | SupervisedExamples]
    preview: Callable[[], tuple[str, list[int]]]  # the first prompt, and some prompts' lengths
    reward_input: str | None = None  # what reward functions are given: strings or messages
    teacher: TeacherFiles | None = None

    @property
    def total_steps(self) -> int:
        return self.settings.total_steps(len(self.dataset.problems))

    @functools.cached_property
    def reward_fingerprints(self) -> dict[str, str]:
        return fingerprints.of_rewards(
            self.settings.section(RewardSettings), self.settings.section(ToolSettings)
        )
