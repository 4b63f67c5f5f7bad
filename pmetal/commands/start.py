"""Builds the training loop: loads the model, restores the checkpoint and opens the logs."""

import contextlib
import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import tomli_w

from pmetal import __version__
from pmetal.checkpoints.folder import clear, sweep
from pmetal.checkpoints.result import write_result
from pmetal.checkpoints.state import SavedState, TrainerState
from pmetal.checkpoints.store import Checkpoint
from pmetal.commands import resuming
from pmetal.commands.engine import build_engine
from pmetal.commands.loading import load_model
from pmetal.commands.prepared import PreparedRun
from pmetal.config.folders import CONFIG_FILE
from pmetal.config.resolve import to_plain
from pmetal.config.sections import WatchSettings, WeightSettings
from pmetal.distributed.consistency import check_same, digest_of_rows, digest_of_tensors
from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.evaluation.evaluator import Evaluator
from pmetal.files import write_atomically, writing
from pmetal.memory.plan import MemoryPlan
from pmetal.models.adapter import Adapter
from pmetal.models.policy import Policy
from pmetal.models.record import record_of
from pmetal.ops import device, registry
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.reporter import Reporter
from pmetal.training.loop import Loop
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.recorder import Recorder, RunWriter
from pmetal.training.signals import Stopper
from pmetal.training.update import Updater

logger = logging.getLogger(__name__)


def run_facts(
    run: PreparedRun, plan: MemoryPlan, world: World, folder: Path | None
) -> dict[str, Any]:
    """What the log's first line, the summary and `--dry-run` all say."""
    return {
        "method": run.settings.method,
        "model": run.settings.model,
        "dataset": run.dataset.name,
        "problems": len(run.dataset.problems),
        "skipped_rows": run.dataset.skipped,
        "output": str(folder) if folder else None,
        "device": device.name(),
        "ranks": world.size,
        "memory_plan": plan.facts(),
    }


def build_loop(
    run: PreparedRun,
    plan: MemoryPlan,
    world: World,
    folder: Path | None,
    checkpoint: Checkpoint | None,
    adapter: Adapter | None,
    stopper: Stopper,
    stack: contextlib.ExitStack,
) -> Loop:
    settings, steps, eval_set = run.settings, run.total_steps, run.eval_set
    with stopper.interruptible():
        fingerprint = run.model.fingerprint()
        if checkpoint:
            resuming.check_content(checkpoint, "model", fingerprint)
        check_same(world, {"the model's files": fingerprint})

        policy = load_model(run.model, plan, adapter)
        make_trainable(policy, run, adapter)
        reference = policy.reference if adapter else None
        optimiser = Optimiser(_restore(policy, checkpoint), settings.section(WeightSettings), steps)
        engine = build_engine(policy, run.model.chat, settings, plan.rollout)
        source, evaluator = run.make_source(engine, steps), None
        if checkpoint:
            source.restore(checkpoint.state.step_source)
        if eval_set:
            scorers = eval_set.scorer, eval_set.grader
            evaluator = Evaluator(
                eval_set.make_source(engine), *scorers, world, settings.eval_every, steps
            )
        held_out = digest_of_rows(eval_set.problems) if eval_set else None
        if world.size > 1:
            digest = reference and digest_of_tensors(reference)
            check_same(world, {"--eval-dataset": held_out, "--adapter": digest})

    constants = SavedState(
        command=settings.command,
        settings=to_plain(settings),
        model=fingerprint,
        dataset=run.dataset.fingerprint,
        held_out=held_out,
        lora_scale=policy.lora_scale,
        budget_bytes=world.gather(plan.budget_bytes),
    )
    state = checkpoint.state.trainer if checkpoint else TrainerState()
    if checkpoint and checkpoint.state.eval_set != held_out:  # scores on other rows do not compare
        state = replace(state, best_step=None, best_score=None, first_score=None)
    writer = None
    if folder:
        reporter = stack.enter_context(_open_folder(run, folder, constants.settings, state.step))
        facts = run_facts(run, plan, world, folder)
        reporter.start({**facts, "kernels": registry.choices(), "version": __version__})
        chat = run.model.chat
        record = record_of(
            constants.settings,
            model_fingerprint=fingerprint,
            instruction=chat.instruction,
            template=chat.template_source,
            date=chat.today,
        )
        save = functools.partial(write_result, policy, record, run.model.folder)
        writer = RunWriter(folder, reporter, save, constants, reference)
    updater = Updater(
        *(policy, optimiser, run.algorithm, world),
        temperature=run.temperature,
        micro_batch_tokens=plan.micro_batch_tokens,
        recompute=plan.recompute,
        seed=settings.seed,
        logit_rows=plan.logit_rows,
    )
    recorder = Recorder(writer, source, optimiser, state, settings.checkpoint_every)
    return Loop(source, updater, evaluator, recorder, stopper, settings.max_completion_length)


def make_trainable(policy: Policy, run: PreparedRun, adapter: Adapter | None) -> None:
    """Unfreezes what --train-mode trains, and keeps the starting weights as the KL reference."""
    settings = run.settings
    if settings.train_mode == "full":
        if any(hasattr(module, "bits") for module in policy.model.modules()):
            raise InputError(
                f"{settings.model} is quantised, and --train-mode full needs float weights. "
                "Use the float model, or --train-mode lora."
            )
        for part in policy.network.text_parts:
            part.unfreeze()
        policy.reference = policy.weights if run.algorithm.beta else None
    elif adapter:
        logger.info("Starting from an adapter of rank %d, whose shape is kept.", adapter.rank)
        saved = adapter.renamed_for(policy.model).weights  # a bfloat16 model's own copy is rounded
        policy.reference = {name: saved[name] for name in policy.weights}
    else:
        policy.add_lora(settings.lora_r, settings.lora_alpha, settings.lora_targets, settings.seed)
    policy.network.lora_state.dropout = settings.lora_dropout
    mx.eval(policy.reference or [])


def _restore(policy: Policy, checkpoint: Checkpoint | None) -> OptimiserState:
    if checkpoint:
        state = OptimiserState.from_checkpoint(checkpoint)
    else:
        state = OptimiserState.fresh(policy.reference or policy.weights)
    policy.set_weights(state.weights)
    mx.reset_peak_memory()
    return state


def _open_folder(run: PreparedRun, folder: Path, config: dict[str, Any], step: int) -> Reporter:
    """This is the first change to an earlier run's files. Every check comes before it."""
    with writing(folder):
        if run.settings.overwrite:
            clear(folder)
        sweep(folder)
        write_atomically(folder / CONFIG_FILE, tomli_w.dumps(config))
    facts = RunFacts(run.settings.method, run.total_steps, step, config)
    return Reporter(folder, run.settings.section(WatchSettings), facts)
