"""A training command that has passed its preflight. Nothing is loaded or written yet."""

import contextlib
import logging
import math
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmetal.checkpoints import resume
from pmetal.checkpoints.store import Checkpoint
from pmetal.config.commands import GrpoSettings, TrainingSettings, TrainSettings
from pmetal.distributed import consistency
from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.memory.plan import MemoryPlan, plan_memory
from pmetal.models.adapter import write_adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.ops import device, registry
from pmetal.reporting.reporter import check_metrics_path, check_trackers
from pmetal.server import require_http
from pmetal.training.course import Course, Imitation, Reinforcement

logger = logging.getLogger(__name__)

Summary = dict[str, Any]


@dataclass(frozen=True)
class Job:
    settings: TrainingSettings
    world: World
    folder: Path | None  # only the first rank has one
    course: Course
    plan: MemoryPlan

    @property
    def total_steps(self) -> int:
        draws = len(self.course.dataset.problems) * self.settings.epochs
        return self.settings.max_steps or math.ceil(draws / self.settings.prompts_per_step)

    def facts(self) -> Summary:
        dataset = self.course.dataset
        return {
            "method": self.course.method,
            "model": self.settings.model,
            "dataset": dataset.name,
            "problems": len(dataset.problems),
            "skipped_rows": dataset.skipped,
            "output": str(self.folder) if self.folder else None,
            "device": device.name(),
            "ranks": self.world.size,
            "memory_plan": self.plan.facts(),
        }

    def preview(self) -> Summary:
        prompt, lengths = self.course.preview()
        return {
            "ok": True,
            "dry_run": True,
            **self.facts(),
            "columns": self.course.dataset.columns,
            "prompt": prompt,
            "prompt_tokens": {
                "median": statistics.median(lengths),
                "max": self.course.work.prompt_tokens,
            },
            "steps": self.total_steps,
        }


def prepare(
    settings: GrpoSettings | TrainSettings,
    world: World,
    folder: Path | None,
    stack: contextlib.ExitStack,
) -> tuple[Job, Checkpoint | None]:
    """The preflight, cheapest checks first. `stack` closes the rewards' workers."""
    consistency.check_same_settings(world, settings)
    if folder:
        check_trackers(settings)
        check_metrics_path(settings)
    if settings.require_fused_logp:
        registry.require_fused_logp()
    checkpoint = resume.find_checkpoint(folder, world) if settings.resume else None
    if settings.adapter and not checkpoint:
        read_adapter(settings.adapter)  # to refuse a bad one now
    course = _choose_course(settings, world, stack)
    if checkpoint:
        resume.check_settings(checkpoint, settings.command, course.model.settings)
        resume.check_content(checkpoint, "dataset", course.dataset.fingerprint)
        plan = _resumed_plan(settings, course, world, checkpoint)
    else:
        plan = plan_memory(course.model.folder, settings, course.work)
    consistency.check_same(world, {"the dataset's content": course.dataset.fingerprint})
    job = Job(settings, world, folder, course, plan)
    if checkpoint and checkpoint.step >= job.total_steps:
        logger.info("The run has taken its steps. For more, add --max-steps with a larger number.")
    return job, checkpoint


def _choose_course(
    settings: GrpoSettings | TrainSettings, world: World, stack: contextlib.ExitStack
) -> Course:
    if isinstance(settings, TrainSettings):
        return Imitation(settings, stack)
    if settings.task_url is None:
        return Reinforcement(settings, stack)
    require_http("--task-url")
    from pmetal.training.task_course import TaskCourse

    return TaskCourse(settings, world, stack)


def _resumed_plan(
    settings: TrainingSettings, course: Course, world: World, checkpoint: Checkpoint
) -> MemoryPlan:
    """The checkpoint's, if it fits: a default budget follows free memory, and plans round apart."""
    with tempfile.TemporaryDirectory() as scratch:
        if start := resume.saved_start(checkpoint):  # plans read a folder, which may be gone
            write_adapter(Path(scratch), start, settings.model, blocks=0)
            settings = settings.model_copy(update={"adapter": Path(scratch)})
        plan = plan_memory(course.model.folder, settings, course.work)
        budgets = checkpoint.state["budget_bytes"]
        if settings.max_memory or len(budgets) != world.size:
            return plan
        as_before = settings.model_copy(update={"max_memory": (budgets[world.rank] + 0.5) / 1e9})
        with contextlib.suppress(InputError):  # the settings have outgrown that budget
            earlier = plan_memory(course.model.folder, as_before, course.work)
            if earlier.peak_bytes <= plan.budget_bytes:
                return earlier
    return plan
