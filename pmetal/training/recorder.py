"""Logs each step, and keeps a snapshot of the latest one for checkpoints."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pmetal.checkpoints.folder import BEST_FOLDER, SUMMARY_FILE, RunFolder
from pmetal.checkpoints.state import SavedState, TrainerState
from pmetal.checkpoints.store import Checkpoint, amend_checkpoint, save_checkpoint
from pmetal.evaluation.evaluator import Evaluation
from pmetal.evaluation.verdict import LATEST_DRAWS
from pmetal.files import write_atomically, writing
from pmetal.models.tensors import Tensors
from pmetal.records import Group, Metrics, mean
from pmetal.reporting.logs import plain
from pmetal.reporting.reporter import Reporter
from pmetal.training.optimiser import Optimiser
from pmetal.training.step_data import StepData, StepSource

_LAST_GROUPS = 16  # a step may have had only one group with reward variance


@dataclass(frozen=True)
class RunWriter:
    """What it takes to write the run's files. Only rank 0 has one."""

    folder: RunFolder
    reporter: Reporter
    write_result: Callable[[Path, Tensors], None]  # writes an adapter or a model into a folder
    constants: SavedState  # with the fields that no step changes
    reference: Tensors | None  # the starting adapter


class Recorder:
    def __init__(
        self,
        writer: RunWriter | None,
        source: StepSource,
        optimiser: Optimiser,
        state: TrainerState,
        checkpoint_every: int,
        checkpoint_minutes: float,
    ) -> None:
        # Now, at the latest checkpoint, and when this process took the run up.
        self.state = self.saved = self.initial = state
        self._writer, self._source, self._optimiser = writer, source, optimiser
        self._every, self._minutes = checkpoint_every, checkpoint_minutes
        self.last_groups: Sequence[Group] = ()  # the latest that taught the policy something
        self._saved_at = time.monotonic()
        self._snapshot = optimiser.state, source.snapshot()

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def folder(self) -> Path | None:
        return self._writer.folder.path if self._writer else None

    @property
    def is_evaluated(self) -> bool:
        return self.state.evaluated_step == self.step

    @property
    def is_checkpoint_due(self) -> bool:
        """Also true at a new best step, so that after a resume `best/` holds the step named."""
        is_late = 0 < self._minutes <= (time.monotonic() - self._saved_at) / 60
        is_notable = self.step in (self.state.best_step, self.saved.step)
        return is_late or is_notable or self.step % self._every == 0

    def activity(self, text: str) -> None:
        """Shows on the live display what the run is doing."""
        if self._writer:
            self._writer.reporter.activity(text)

    def record(self, data: StepData, update: Metrics) -> None:
        """Updates the run's totals, logs the step, and takes a snapshot for checkpoints."""
        before, reward = self.state, data.metrics.get("reward")
        scores = [score.task_total for group in data.scored for score in group.scores]
        after = replace(
            before,
            step=before.step + 1,
            tokens=before.tokens + data.tokens,
            loss_sum=before.loss_sum + (0 if update["update/skipped"] else update["loss"] or 0),
            reward_sum=before.reward_sum + (reward or 0),
            rewarded_steps=before.rewarded_steps + (reward is not None),
            unscored_steps=before.unscored_steps
            + (set(scores) == {None} and "teacher/kl" not in update),
            updated_steps=before.updated_steps + bool(update["grad_norm"]),
            skipped_updates=before.skipped_updates + int(update["update/skipped"] or 0),
            first_draws=(*before.first_draws, *data.first_draws),
            later_draws=(*before.later_draws, *data.later_draws)[-LATEST_DRAWS:],
        )
        metrics = {"step": after.step, "num_tokens": after.tokens} | data.metrics | update
        if not data.scored:
            metrics["train/tokens_per_s"] = data.tokens / (update["time/step_s"] or 1)
        if self._writer and self.folder:  # which raises as soon as the folder has gone
            advantages = data.advantages if data.scored else ()
            self._writer.reporter.step(metrics, data.scored, advantages)
        pairs = zip(data.groups, data.advantages, strict=True)
        taught = [group for group, values in pairs if "teacher/kl" in update or any(values)]
        self.last_groups = [*taught, *self.last_groups][:_LAST_GROUPS]
        self.state, self._snapshot = after, (self._optimiser.state, self._source.snapshot())

    def record_evaluation(self, evaluation: Evaluation) -> None:
        """Logs it, and writes `best/` if no earlier evaluation was as good."""
        score, best = mean(evaluation.scores), self.state.best_score
        after = replace(
            self.state,
            evaluated_step=self.step,
            score_name=evaluation.measure,
            last_score=score,
            last_scores=evaluation.scores,
            last_truncated=evaluation.truncated,
        )
        if self.step == 0:
            after = replace(after, first_score=score, first_scores=evaluation.scores)
            after = replace(after, first_truncated=evaluation.truncated)
        sign = -1 if evaluation.measure == "loss" else 1
        if score is not None and (best is None or sign * score > sign * best):
            after = replace(after, best_step=self.step, best_score=score)
            self._write_result(BEST_FOLDER)
        if self._writer:
            self._writer.reporter.eval(self.step, evaluation.metrics)
        self.state = after

    def save(self) -> None:
        """Checkpoints the last finished step. All ranks must call this together."""
        if not self.step or self.saved == self.state:
            return
        optimiser, get_source_state = self._snapshot
        source_state = get_source_state()
        if writer := self._writer:
            writer.reporter.sync()
            now = {"trainer": self.state, "updates": optimiser.updates, "step_source": source_state}
            state = writer.constants.model_copy(update=now)
            tensors = optimiser.tensors()
            tensors |= {"reference": writer.reference} if writer.reference else {}
            write = amend_checkpoint if self.saved.step == self.step else save_checkpoint
            with writing(folder := writer.folder.path):
                write(folder, Checkpoint(self.step, state, tensors))
        self.saved, self._saved_at = self.state, time.monotonic()
        self._write_result()

    def finish(self) -> None:
        """Saves. A run that was killed between a checkpoint and its adapter gets the adapter."""
        if self.step and self.saved == self.state:
            self._write_result()
        self.save()

    def summarise(self, summary: Mapping[str, Any]) -> None:
        if folder := self.folder:
            with writing(folder):
                write_atomically(folder / SUMMARY_FILE, json.dumps(plain(summary), indent=2) + "\n")

    def end(self, summary: Mapping[str, Any]) -> None:
        if self._writer:
            self._writer.reporter.end(summary)
        self.summarise(summary)

    def _write_result(self, subfolder: str = "") -> None:
        if writer := self._writer:
            with writing(folder := writer.folder.path):
                writer.write_result(folder / subfolder, self._snapshot[0].weights)
