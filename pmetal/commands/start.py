"""Builds the training loop: loads the model, restores the checkpoint and opens the logs."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import tomli_w

from pmetal import __version__
from pmetal.checkpoints.folder import RunFolder, clear, sweep
from pmetal.checkpoints.result import write_result
from pmetal.checkpoints.state import SavedState, TrainerState
from pmetal.checkpoints.store import Checkpoint
from pmetal.commands import fingerprints, resuming
from pmetal.commands.engine import build_engine
from pmetal.commands.loading import load_model
from pmetal.commands.prepared import PreparedRun, RunStart
from pmetal.commands.tools import common_tools
from pmetal.config.folders import CONFIG_FILE
from pmetal.config.resolve import to_plain
from pmetal.config.sections import (
    AsyncSettings,
    RewardSettings,
    WatchSettings,
    WeightSettings,
)
from pmetal.distributed.consistency import check_same, digest_of_tensors
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.engine.scheduler import Budget
from pmetal.errors import InputError
from pmetal.evaluation.evaluator import Evaluator, supervised_losses
from pmetal.evaluation.overlap import ProblemHashes
from pmetal.files import write_atomically, writing
from pmetal.memory.plan import MemoryPlan
from pmetal.models.adapter import Adapter
from pmetal.models.policy import Policy
from pmetal.models.record import record_of
from pmetal.ops import device, registry
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.reporter import Reporter
from pmetal.rewards.tasks.json_schema import read_schema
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
    run: PreparedRun, plan: MemoryPlan, start: RunStart, folder: Path | None, stopper: Stopper
) -> Loop:
    settings, world, checkpoint = run.settings, start.world, start.checkpoint
    with stopper.interruptible():
        fingerprint = run.model.fingerprint()
        if checkpoint:
            resuming.check_content(checkpoint, "model", fingerprint)
        check_same(world, {"the model's files": fingerprint})

        policy = load_model(run.model, plan, start.adapter)
        make_trainable(policy, run, start.adapter)
        reference = policy.reference if start.adapter else None
        weights = _restore(policy, checkpoint)
        optimiser = Optimiser(weights, settings.section(WeightSettings), run.total_steps)
        updater = build_updater(run, plan, policy, optimiser, world)
        engine, eval_engine = _engines(run, policy, plan.rollout)
        source = run.make_source(engine, run.total_steps)
        if checkpoint:
            source.restore(checkpoint.state.step_source)
        evaluator = _evaluator(run, policy, eval_engine, world)
        constants = _constants(run, fingerprint, policy, world.gather(plan.budget_bytes))
        if world.size > 1:
            adapter = reference and digest_of_tensors(reference)
            rows = run.eval_set and run.eval_set.fingerprint
            check_same(world, {"--eval-dataset": rows, "--adapter": adapter})

    state = resuming.comparable_state(checkpoint.state, constants) if checkpoint else TrainerState()
    writer = None
    if folder:
        reporter = start.stack.enter_context(
            _open_folder(run, folder, constants.settings, state.step)
        )
        facts = run_facts(run, plan, world, folder)
        reporter.start({**facts, "kernels": registry.choices(), "version": __version__})
        assert constants.record
        save = functools.partial(
            write_result,
            policy,
            constants.record,
            run.model.folder,
            trust_remote_code=settings.trust_remote_code,
        )
        writer = RunWriter(RunFolder(folder), reporter, save, constants, reference)
    intervals = settings.checkpoint_every, settings.checkpoint_minutes
    recorder = Recorder(writer, source, optimiser, state, *intervals)
    return Loop(source, updater, evaluator, recorder, stopper, settings.max_completion_length)


def build_updater(
    run: PreparedRun, plan: MemoryPlan, policy: Policy, optimiser: Optimiser, world: World
) -> Updater:
    return Updater(
        *(policy, optimiser, run.algorithm, world),
        temperature=run.temperature,
        micro_batch_tokens=plan.micro_batch_tokens,
        recompute=plan.recompute,
        seed=run.settings.seed,
        logit_rows=plan.logit_rows,
        teacher=run.teacher.load(plan.longest) if run.teacher else None,
    )


def _engines(run: PreparedRun, policy: Policy, budget: Budget) -> tuple[Engine, Engine]:
    """For training and for evaluation. They are one, unless sequences outlive a training step."""
    settings, chat, context = run.settings, run.model.chat, run.model.context_length
    if not settings.section(AsyncSettings).partial_rollouts:
        engine = build_engine(policy, chat, settings, budget, context)
        return engine, engine
    slots = min(budget.max_seqs, run.batch.groups * run.batch.group_size)
    undrafted = settings.model_copy(update={"draft_model": None})  # the plan has one copy of it
    return (
        build_engine(policy, chat, settings, replace(budget, max_seqs=slots), context),
        build_engine(policy, chat, undrafted, budget, context),
    )


def _evaluator(run: PreparedRun, policy: Policy, engine: Engine, world: World) -> Evaluator | None:
    if not (held_out := run.eval_set):
        return None
    get_losses = functools.partial(supervised_losses, policy, held_out.examples)
    return Evaluator(
        *(held_out.make_source(engine), held_out.scorer, held_out.grader, held_out.measure),
        get_losses=get_losses if held_out.examples else None,
        world=world,
        every=run.settings.eval_every,
        total_steps=run.total_steps,
    )


def _constants(run: PreparedRun, model: str, policy: Policy, budgets: list[int]) -> SavedState:
    """The part of a checkpoint's state that no step changes."""
    settings, chat, earlier = to_plain(run.settings), run.model.chat, run.model.record
    problems = () if "task_url" in settings else run.dataset.problems  # seeds have no prompts
    schema = (chosen := run.settings.section(RewardSettings)).json_schema
    record = record_of(
        settings,
        model_fingerprint=model,
        instruction=chat.instruction,
        json_schema=read_schema(schema) if schema and "json" in chosen.built_in_rewards else None,
        template=chat.template_source,
        date=chat.today,
        tools=common_tools(problems),
        problem_hashes=ProblemHashes.of(problems, earlier).encode(),
    )
    return SavedState(
        command=run.settings.command,
        settings=settings,
        record=record,
        lora_scale=policy.lora_scale,
        budget_bytes=budgets,
        model=model,
        dataset=run.dataset.fingerprint,
        tokenizer=fingerprints.of_tokenizer(chat),
        rewards=run.reward_fingerprints,
        held_out=resuming.held_out_fingerprint(run),
        scoring=resuming.scoring_fingerprint(run),
    )


def make_trainable(policy: Policy, run: PreparedRun, adapter: Adapter | None) -> None:
    """Unfreezes what --train-mode trains, and keeps the starting weights as the KL reference."""
    settings = run.settings
    if settings.train_mode == "full":
        if any(hasattr(module, "bits") for module in policy.model.modules()):
            raise InputError(
                f"{settings.model} is quantised, and --train-mode full needs float weights. "
                "Use the float model, or --train-mode lora."
            )
        policy.network.text.unfreeze()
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
    """Cleans the run's folder, writes its config, and opens its logs.

    This is the first change to an earlier run's files. Every check comes before it.
    """
    with writing(folder):
        if run.settings.overwrite:
            clear(folder)
        sweep(folder)
        write_atomically(folder / CONFIG_FILE, tomli_w.dumps(config))
    facts = RunFacts(run.settings.method, run.total_steps, step, config)
    return Reporter(folder, run.settings.section(WatchSettings), facts)
