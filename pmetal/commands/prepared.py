"""A training run whose inputs have been checked. Nothing has been loaded or written yet."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pmetal.commands.eval_set import EvalSet
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import TrainingSettings
from pmetal.data.dataset import Dataset
from pmetal.engine.engine import Engine
from pmetal.memory.costs import BatchShape
from pmetal.objective.presets import Algorithm
from pmetal.training.rl import RolloutBuffer
from pmetal.training.sft import SupervisedExamples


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

    @property
    def total_steps(self) -> int:
        draws = len(self.dataset.problems) * self.settings.epochs
        return self.settings.max_steps or math.ceil(draws / self.settings.prompts_per_step)
