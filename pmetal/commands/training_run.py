"""Takes a training command from start to end: check, plan, load, train, and save."""

import contextlib
import logging
import statistics
from collections.abc import Callable
from pathlib import Path

from pmetal.checkpoints.folder import claim
from pmetal.checkpoints.resume import find_checkpoint
from pmetal.commands import finish, resuming
from pmetal.commands.finish import Summary
from pmetal.commands.migration import is_format_1, migrate_checkpoint
from pmetal.commands.planning import describe_workload, fit_or_refuse, with_teacher
from pmetal.commands.prepared import PreparedRun, RunStart
from pmetal.commands.ranks import check_same_inputs, check_same_settings
from pmetal.commands.start import build_loop, run_facts
from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import RunSettings, WatchSettings, flag
from pmetal.distributed.world import World
from pmetal.memory.plan import MemoryPlan, plan_memory
from pmetal.models.adapter_import import read_adapter
from pmetal.ops import registry
from pmetal.reporting.logs import check_metrics_path
from pmetal.reporting.trackers import check_trackers
from pmetal.training.signals import Stopper, StopRequested, awake

logger = logging.getLogger(__name__)

_INPUTS = (
    *("model", "adapter", "draft_model", "reward_model", "teacher"),
    *("dataset", "eval_dataset"),
)


def run_training(settings: TrainingSettings, prepare: Callable[[RunStart], PreparedRun]) -> Summary:
    """`prepare` reads and checks the command's own inputs."""
    world, folder = World(), None
    with contextlib.ExitStack() as stack:
        stopper = stack.enter_context(Stopper(settings.timeout, world.size == 1, world.is_lost))
        stack.enter_context(awake())
        try:
            if world.rank == 0:
                inputs = {flag(name): getattr(settings, name, None) for name in _INPUTS}
                inputs = {name: x for name, x in inputs.items() if not isinstance(x, list)}
                place = claim(settings.section(RunSettings), settings.command, inputs)
                folder = stack.enter_context(place)
            else:
                _log_only_warnings(stack)
            with stopper.interruptible():
                start = find_start(settings, world, folder, stack)
                run = prepare(start)
                plan = check_and_plan(run, start)
                facts = run_facts(run, plan, world, folder)
                if settings.dry_run:
                    return _preview(run, facts)
            loop = build_loop(run, plan, start, folder, stopper)
            del start  # or the checkpoint's tensors would stay in memory beside their successors
        except (StopRequested, Exception) as error:
            failure = world.fail(error)
            if isinstance(failure, StopRequested):
                return finish.stopped_early(settings, folder, stopper)
            raise failure from failure.__cause__

        cause = None
        try:
            loop.recorder.summarise(finish.summary_of(facts, loop))
            loop.run(run.total_steps)
        except (StopRequested, Exception) as error:
            cause = error
        return finish.conclude(settings, facts, loop, cause)


def find_start(
    settings: TrainingSettings, world: World, folder: Path | None, stack: contextlib.ExitStack
) -> RunStart:
    """Makes the checks that need no rows, and reads the checkpoint or adapter to start from."""
    check_same_settings(world, settings)
    if folder:
        check_trackers(settings.section(WatchSettings))
        check_metrics_path(settings.section(WatchSettings))
    if settings.require_fused_logp:
        registry.require_fused_logp()
    if settings.resume and (checkpoint := find_checkpoint(folder, world)):
        checkpoint = migrate_checkpoint(checkpoint) if is_format_1(checkpoint) else checkpoint
        return RunStart(world, stack, checkpoint, checkpoint.initial_adapter)
    return RunStart(
        world, stack, None, read_adapter(settings.adapter) if settings.adapter else None
    )


def check_and_plan(run: PreparedRun, start: RunStart) -> MemoryPlan:
    world, checkpoint = start.world, start.checkpoint
    if checkpoint:
        resuming.check_run(checkpoint, run)
        if checkpoint.step >= run.total_steps:
            logger.info(
                "The run has taken its steps. For more, add --max-steps with a larger number."
            )
    workload = describe_workload(run.model.folder, run.settings, run.batch, start.adapter)
    workload = with_teacher(workload, run.teacher)
    plan = fit_or_refuse(workload, run.settings)
    check_same_inputs(world, run)

    # The default budget follows free memory, and another plan rounds differently. So a resumed run
    # keeps its plan while that fits.
    budgets = checkpoint.state.budget_bytes if checkpoint else []
    if len(budgets) == world.size and not run.settings.max_memory:
        earlier = plan_memory(workload, budgets[world.rank])
        if earlier.fits and earlier.peak_bytes <= plan.budget_bytes:
            return earlier
    return plan


def _preview(run: PreparedRun, facts: Summary) -> Summary:
    prompt, lengths = run.preview()
    return {
        "ok": True,
        "dry_run": True,
        **facts,
        "columns": run.dataset.columns,
        "reward_input": run.reward_input,
        "prompt": prompt,
        "prompt_tokens": {"median": statistics.median(lengths), "max": run.batch.prompt_tokens},
        "steps": run.total_steps,
    }


def _log_only_warnings(stack: contextlib.ExitStack) -> None:
    """Rank 0 prints the notices that every rank would."""
    package = logging.getLogger("pmetal")
    stack.callback(package.setLevel, package.level)
    package.setLevel(logging.WARNING)
