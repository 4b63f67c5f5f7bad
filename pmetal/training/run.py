"""A training command from end to end: check, load, run the loop, and save however it ends."""

import contextlib
import logging
import math
import shlex
import statistics
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import tomli_w

from pmetal import __version__
from pmetal.config.commands import GrpoSettings, TrainingSettings, TrainSettings
from pmetal.config.folders import CONFIG_FILE
from pmetal.config.resolve import to_plain
from pmetal.errors import Interrupted, RunError
from pmetal.files import write_atomically
from pmetal.models.adapter import Adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.policy import Policy
from pmetal.ops import device, dispatch
from pmetal.reporting.reporter import Reporter, RunFacts, check_metrics_path, check_trackers
from pmetal.training import resuming
from pmetal.training.checkpoint import Checkpoint
from pmetal.training.course import Course, Imitation, Reinforcement
from pmetal.training.folder import choose_folder, clear, hold
from pmetal.training.journal import Desk, Journal, Progress, disk_failure
from pmetal.training.loop import Loop
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.plan import Plan, plan_memory
from pmetal.training.preflight import spread
from pmetal.training.ranks import Ranks
from pmetal.training.stopping import TIMEOUT, Stopper, StopRequested
from pmetal.training.update import Updater
from pmetal.training.weights import make_trainable, write_result

logger = logging.getLogger(__name__)

Summary = dict[str, Any]


def run(settings: GrpoSettings | TrainSettings) -> Summary:
    with contextlib.ExitStack() as stack:
        job = Job(settings, stack)
        return job.preview() if settings.dry_run else job.train()


class Job:
    def __init__(self, settings: GrpoSettings | TrainSettings, stack: contextlib.ExitStack) -> None:
        """The preflight."""
        self._began = time.perf_counter()
        self.settings: TrainingSettings = settings
        self._stack, self.ranks = stack, Ranks()
        self.stopper = Stopper(settings.timeout, at_once=self.ranks.size == 1)
        self.folder = choose_folder(settings) if self.ranks.rank == 0 else None
        if self.folder:
            check_trackers(settings)
            check_metrics_path(settings)
        if settings.require_fused_logp:
            dispatch.require_fused_logp()
        self.course: Course = (
            Reinforcement(settings, stack)
            if isinstance(settings, GrpoSettings)
            else Imitation(settings, stack)
        )
        if settings.adapter:
            read_adapter(settings.adapter)  # to refuse a bad one now
        self.plan: Plan = plan_memory(self.course.model.folder, settings, self.course.work)
        draws = len(self.course.dataset.problems) * settings.epochs
        self.total_steps = settings.max_steps or math.ceil(draws / settings.prompts_per_step)

    def preview(self) -> Summary:
        dataset, chat = self.course.dataset, self.course.model.chat
        lengths = chat.lengths(spread(dataset.problems))
        return {
            "ok": True,
            "dry_run": True,
            **self._facts(),
            "columns": dataset.columns,
            "prompt": chat.render(dataset.problems[0]).text,
            "prompt_tokens": {
                "median": statistics.median(lengths),
                "max": self.course.work.prompt_tokens,
            },
            "steps": self.total_steps,
        }

    def train(self) -> Summary:
        loop = self._assemble()
        journal = loop.journal
        failure: BaseException | None = None
        with self.stopper:
            try:
                journal.summarise(self._summary(journal, ok=False))
                loop.run(self.total_steps)
            except (StopRequested, Exception) as error:
                failure = error
            stopped = self.stopper.reason if isinstance(failure, StopRequested) else None
            ok = failure is None or stopped == TIMEOUT
            try:
                journal.save()
                summary = self._summary(journal, ok) | ({"stopped": stopped} if stopped else {})
                journal.end(summary)
            except OSError as error:
                raise disk_failure(error) from None
        if failure is None:
            return summary
        saved = f"Step {journal.step} is saved. To go on: {self._resume_command()}"
        if stopped == TIMEOUT:
            logger.info("The time is up. %s", saved)
            return summary
        if stopped:
            raise Interrupted(f"{stopped}. {saved}") from None
        if isinstance(failure, OSError):
            raise disk_failure(failure) from None
        if isinstance(failure, RunError):
            raise RunError(f"{failure} {saved}") from None
        raise failure

    def _assemble(self) -> Loop:
        settings, course, plan, ranks = self.settings, self.course, self.plan, self.ranks
        if self.folder:
            self._stack.enter_context(hold(self.folder, settings))
        identity = {
            "command": settings.command,
            "model": course.model.fingerprint(),
            "dataset": course.dataset.fingerprint,
            "settings": to_plain(course.model.settings),
        }
        found = resuming.find_checkpoint(self.folder) if self.folder and settings.resume else None
        if checkpoint := resuming.send_out(found, ranks):
            resuming.check_same_run(checkpoint, identity)

        policy = self._load_policy(checkpoint)
        fresh = OptimiserState.fresh(policy.weights)
        state = resuming.saved_optimiser(checkpoint) if checkpoint else fresh
        optimiser = Optimiser(state, settings, self.total_steps)
        policy.set_weights(state.weights)
        teacher, evaluator = course.begin(policy, plan, ranks, self.total_steps)
        if checkpoint:
            teacher.restore(checkpoint.state["teacher"])
        progress = resuming.saved_progress(checkpoint) if checkpoint else Progress()

        desk = self._open_desk(self.folder, policy, progress, identity) if self.folder else None
        updater = Updater(
            *(policy, optimiser, course.algorithm, ranks),
            *(course.temperature, plan.pass_tokens, plan.recompute, settings.seed),
        )
        journal = Journal(desk, teacher, optimiser, progress, settings.checkpoint_every)
        return Loop(
            teacher, updater, evaluator, journal, self.stopper, settings.max_completion_length
        )

    def _load_policy(self, checkpoint: Checkpoint | None) -> Policy:
        settings = self.settings
        device.prepare(self.plan.budget_bytes)
        dispatch.settle()
        policy = self.course.model.load(quantise=settings.train_mode == "qlora")
        start = read_adapter(settings.adapter, policy.model) if settings.adapter else None
        if start and checkpoint and "reference" in checkpoint.tensors:
            start = Adapter(checkpoint.tensors["reference"], start.scale)
        make_trainable(policy, settings, start)
        if start or (settings.train_mode == "full" and self.course.algorithm.beta):
            policy.reference = policy.weights
        mx.reset_peak_memory()
        return policy

    def _open_desk(
        self, folder: Path, policy: Policy, progress: Progress, identity: dict[str, Any]
    ) -> Desk:
        """Only now, when nothing more can be refused, is an earlier run touched."""
        settings, config = self.settings, identity["settings"]
        try:
            if settings.overwrite:
                clear(folder)
            write_atomically(folder / CONFIG_FILE, tomli_w.dumps(config))
        except OSError as error:
            raise disk_failure(error) from None
        facts = RunFacts(self.course.method, self.total_steps, progress.step, config)
        reporter = self._stack.enter_context(Reporter(folder, settings, facts))
        reporter.start({**self._facts(), "kernels": dispatch.choices(), "version": __version__})
        source = self.course.model.folder
        return Desk(
            folder,
            reporter,
            lambda into, weights: write_result(into, policy, weights, config["model"], source),
            identity,
            policy.reference if settings.adapter else None,
        )

    def _facts(self) -> Summary:
        dataset = self.course.dataset
        return {
            "method": self.course.method,
            "model": self.settings.model,
            "dataset": dataset.name,
            "problems": len(dataset.problems),
            "skipped_rows": dataset.skipped,
            "output": str(self.folder) if self.folder else None,
            "device": device.name(),
            "ranks": self.ranks.size,
            "memory_plan": self.plan.facts(),
        }

    def _summary(self, journal: Journal, ok: bool) -> Summary:
        done = journal.progress
        return {
            "ok": ok,
            **self._facts(),
            "steps": done.step,
            "kernels": dispatch.choices(),
            "train_loss": done.loss_sum / done.step if done.step else None,
            "reward_mean": done.reward_sum / done.rewarded_steps if done.rewarded_steps else None,
            "best_step": done.best_step,
            "best_score": done.best_score,
            "wall_s": time.perf_counter() - self._began,
        }

    def _resume_command(self) -> str:
        return shlex.join(["pmetal", self.settings.command, "--resume", "-o", str(self.folder)])
