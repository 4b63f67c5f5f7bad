"""Loads the model, restores the checkpoint and opens the logs: all that the loop is made of."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import mlx.core as mx
import tomli_w

from pmetal import __version__
from pmetal.checkpoints import resume
from pmetal.checkpoints.folder import clear, sweep
from pmetal.checkpoints.result import make_trainable, write_result
from pmetal.checkpoints.store import Checkpoint
from pmetal.config.folders import CONFIG_FILE
from pmetal.config.resolve import to_plain
from pmetal.distributed import consistency
from pmetal.files import write_atomically
from pmetal.models.adapter_import import read_adapter
from pmetal.models.policy import Policy
from pmetal.ops import registry
from pmetal.reporting.reporter import Reporter, RunFacts
from pmetal.training.job import Job
from pmetal.training.journal import Desk, Journal, Progress, writing
from pmetal.training.loop import Loop
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.stopping import Stopper
from pmetal.training.update import Updater


def assemble(
    job: Job, checkpoint: Checkpoint | None, stopper: Stopper, stack: contextlib.ExitStack
) -> Loop:
    settings, course, plan, world = job.settings, job.course, job.plan, job.world
    with stopper.interruptible():
        model = course.model.fingerprint()
        if checkpoint:
            resume.check_content(checkpoint, "model", model)
        consistency.check_same(world, {"the model's files": model})

        policy = _load_policy(job, checkpoint)
        start = policy.reference if policy.lora_scale else None
        optimiser = Optimiser(_first_state(policy, checkpoint), settings, job.total_steps)
        teacher, evaluator = course.begin(policy, plan, world, job.total_steps)
        if checkpoint:
            teacher.restore(checkpoint.state["teacher"])
        held_out = consistency.digest_of_rows(evaluator.source.problems) if evaluator else None
        if world.size > 1:
            adapter = start and consistency.digest_of_tensors(start)
            consistency.check_same(world, {"--eval-dataset": held_out, "--adapter": adapter})

    config = to_plain(course.model.settings)
    constants = {
        "command": settings.command,
        "model": model,
        "dataset": course.dataset.fingerprint,
        "held_out": held_out,
        "settings": config,
        "lora_scale": policy.lora_scale,
        "budget_bytes": world.gather(plan.budget_bytes),
    }
    progress = resume.saved_progress(checkpoint, held_out) if checkpoint else Progress()
    desk = None
    if job.folder:
        reporter = stack.enter_context(_open_folder(job, job.folder, config, progress.step))
        reporter.start({**job.facts(), "kernels": registry.choices(), "version": __version__})
        writer = functools.partial(write_result, policy, config["model"], course.model.folder)
        desk = Desk(job.folder, reporter, writer, constants, start)
    updater = Updater(
        *(policy, optimiser, course.algorithm, world),
        temperature=course.temperature,
        micro_batch_tokens=plan.micro_batch_tokens,
        recompute=plan.recompute,
        seed=settings.seed,
        logit_rows=plan.logit_rows,
    )
    journal = Journal(desk, teacher, optimiser, progress, settings.checkpoint_every)
    return Loop(teacher, updater, evaluator, journal, stopper, settings.max_completion_length)


def _load_policy(job: Job, checkpoint: Checkpoint | None) -> Policy:
    """As it was before the first step, which is the reference."""
    settings = job.settings
    job.plan.enforce()
    registry.check_kernels()
    policy = job.course.model.load(quantise=settings.train_mode == "qlora")
    if checkpoint:
        start = resume.saved_start(checkpoint)
    else:
        start = read_adapter(settings.adapter, policy.model) if settings.adapter else None
    make_trainable(policy, settings, start)
    if start:  # as it was saved: a bfloat16 model's own copy is rounded
        policy.reference = {name: start.weights[name] for name in policy.weights}
    elif settings.train_mode == "full" and job.course.algorithm.beta:
        policy.reference = policy.weights
    if policy.reference:
        mx.eval(policy.reference)
    return policy


def _first_state(policy: Policy, checkpoint: Checkpoint | None) -> OptimiserState:
    if checkpoint:
        state = resume.saved_optimiser(checkpoint)
    else:
        state = OptimiserState.fresh(policy.reference or policy.weights)
    policy.set_weights(state.weights)
    mx.reset_peak_memory()
    return state


def _open_folder(job: Job, folder: Path, config: dict[str, Any], step: int) -> Reporter:
    """Only now, when nothing more can be refused, is an earlier run touched."""
    with writing(folder):
        if job.settings.overwrite:
            clear(folder)
        sweep(folder)
        write_atomically(folder / CONFIG_FILE, tomli_w.dumps(config))
    facts = RunFacts(job.course.method, job.total_steps, step, config)
    return Reporter(folder, job.settings, facts)
