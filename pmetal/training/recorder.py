"""Logs each step, and keeps a snapshot of the latest one for checkpoints."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pmetal.checkpoints.folder import BEST_FOLDER, SUMMARY_FILE
from pmetal.checkpoints.state import SavedState, TrainerState
from pmetal.checkpoints.store import Checkpoint, amend_checkpoint, save_checkpoint
from pmetal.files import write_atomically, writing
from pmetal.models.tensors import Tensors
from pmetal.records import Metrics
from pmetal.reporting.reporter import Reporter
from pmetal.training.optimiser import Optimiser
from pmetal.training.step import StepData, StepSource


@dataclass(frozen=True)
class RunWriter:
    """What it takes to write the run's files. Only rank 0 has one."""

    folder: Path
    reporter: Reporter
    write_result: Callable[[Path, Tensors], None]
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
    ) -> None:
        self.state = self.saved = state
        self._writer, self._source, self._optimiser = writer, source, optimiser
        self._every = checkpoint_every
        self._snapshot = optimiser.state, source.snapshot()

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def is_evaluated(self) -> bool:
        return self.state.evaluated_step == self.step

    def activity(self, text: str) -> None:
        if self._writer:
            self._writer.reporter.activity(text)

    def record(self, data: StepData, update: Metrics) -> None:
        before, reward = self.state, data.metrics.get("reward")
        after = replace(
            before,
            step=before.step + 1,
            tokens=before.tokens + data.tokens,
            loss_sum=before.loss_sum + (0 if update["update/skipped"] else update["loss"] or 0),
            reward_sum=before.reward_sum + (reward or 0),
            rewarded_steps=before.rewarded_steps + (reward is not None),
        )
        metrics = {"step": after.step, "num_tokens": after.tokens} | data.metrics | update
        if not data.scored:
            metrics["train/tokens_per_s"] = data.tokens / (update["time/step_s"] or 1)
        if self._writer:
            advantages = data.advantages if data.scored else ()
            self._writer.reporter.step(metrics, data.scored, advantages)
        self.state, self._snapshot = after, (self._optimiser.state, self._source.snapshot())

    def record_evaluation(self, metrics: Metrics) -> None:
        name = "reward" if metrics["eval/accuracy"] is None else "accuracy"
        score = metrics[f"eval/{name}"]
        after = replace(
            self.state,
            evaluated_step=self.step,
            score_name=name,
            first_score=self.state.first_score if self.step else score,
            last_score=score,
        )
        if score is not None and (after.best_score is None or score > after.best_score):
            after = replace(after, best_step=self.step, best_score=score)
        if writer := self._writer:
            if after.best_step == self.step:
                with writing(writer.folder):
                    writer.write_result(writer.folder / BEST_FOLDER, self._snapshot[0].weights)
            writer.reporter.eval(self.step, metrics)
        self.state = after

    def checkpoint_if_due(self) -> None:
        """Also with each new best, so that after a resume `best/` is the step that is named."""
        is_due = self.step % self._every == 0
        if is_due or self.step in (self.state.best_step, self.saved.step):
            self.save()

    def save(self) -> None:
        """The last finished step. All ranks call it: scores that are on their way are gathered."""
        if not self.step or self.saved == self.state:
            return
        optimiser, get_source_state = self._snapshot
        source_state = get_source_state()
        if writer := self._writer:
            writer.reporter.sync()
            now = {"trainer": self.state, "updates": optimiser.updates, "step_source": source_state}
            state = writer.constants.model_copy(update=now)
            tensors = {"weights": optimiser.weights, "m": optimiser.m, "v": optimiser.v}
            tensors |= {"reference": writer.reference} if writer.reference else {}
            write = amend_checkpoint if self.saved.step == self.step else save_checkpoint
            with writing(writer.folder):
                write(writer.folder, Checkpoint(self.step, state, tensors))
        self.saved = self.state
        self._write_result()

    def finish(self) -> None:
        """A run that was killed between its checkpoint and its result gets the result here."""
        if self.saved == self.state:
            self._write_result()
        self.save()

    def summarise(self, summary: Mapping[str, Any]) -> None:
        if writer := self._writer:
            with writing(writer.folder):
                write_atomically(writer.folder / SUMMARY_FILE, json.dumps(summary, indent=2) + "\n")

    def end(self, summary: Mapping[str, Any]) -> None:
        if self._writer:
            self._writer.reporter.end(summary)
        self.summarise(summary)

    def _write_result(self) -> None:
        if (writer := self._writer) and self.step:
            with writing(writer.folder):
                writer.write_result(writer.folder, self._snapshot[0].weights)
