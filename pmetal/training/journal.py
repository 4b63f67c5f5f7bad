"""Writes down each finished step, and can save the last of them at any later moment."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pmetal.checkpoints.folder import BEST_FOLDER, SUMMARY_FILE
from pmetal.checkpoints.store import Checkpoint, amend_checkpoint, save_checkpoint
from pmetal.errors import RunError
from pmetal.files import write_atomically
from pmetal.models.tensors import Tensors
from pmetal.records import Metrics
from pmetal.reporting.reporter import Reporter
from pmetal.training.lesson import Lesson, Teacher
from pmetal.training.optimiser import Optimiser


@dataclass(frozen=True)
class Progress:
    step: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    reward_sum: float = 0.0
    rewarded_steps: int = 0
    evaluated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    score_name: str | None = None
    first_score: float | None = None
    last_score: float | None = None


@dataclass(frozen=True)
class Desk:
    """What only the first rank has."""

    folder: Path
    reporter: Reporter
    write_result: Callable[[Path, Tensors], None]
    constants: Mapping[str, Any]  # the part of a checkpoint's state that no step changes
    reference: Tensors | None  # the starting adapter


class Journal:
    def __init__(
        self,
        desk: Desk | None,
        teacher: Teacher,
        optimiser: Optimiser,
        progress: Progress,
        checkpoint_every: int,
    ) -> None:
        self.progress = self.saved = progress
        self._desk, self._teacher, self._optimiser = desk, teacher, optimiser
        self._every = checkpoint_every
        self._snapshot = optimiser.state, teacher.snapshot()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_evaluated(self) -> bool:
        return self.progress.evaluated_step == self.step

    def activity(self, text: str) -> None:
        if self._desk:
            self._desk.reporter.activity(text)

    def record(self, lesson: Lesson, update: Metrics) -> None:
        before, reward = self.progress, lesson.metrics.get("reward")
        progress = replace(
            before,
            step=before.step + 1,
            tokens=before.tokens + lesson.tokens,
            loss_sum=before.loss_sum + (0 if update["update/skipped"] else update["loss"] or 0),
            reward_sum=before.reward_sum + (reward or 0),
            rewarded_steps=before.rewarded_steps + (reward is not None),
        )
        metrics = {"step": progress.step, "num_tokens": progress.tokens} | lesson.metrics | update
        if not lesson.scored:
            metrics["train/tokens_per_s"] = lesson.tokens / (update["time/step_s"] or 1)
        if self._desk:
            advantages = lesson.advantages if lesson.scored else ()
            self._desk.reporter.step(metrics, lesson.scored, advantages)
        self.progress, self._snapshot = progress, (self._optimiser.state, self._teacher.snapshot())

    def record_evaluation(self, metrics: Metrics) -> None:
        name = "reward" if metrics["eval/accuracy"] is None else "accuracy"
        score = metrics[f"eval/{name}"]
        progress = replace(
            self.progress,
            evaluated_step=self.step,
            score_name=name,
            first_score=self.progress.first_score if self.step else score,
            last_score=score,
        )
        if score is not None and (progress.best_score is None or score > progress.best_score):
            progress = replace(progress, best_step=self.step, best_score=score)
        if desk := self._desk:
            if progress.best_step == self.step:
                with writing(desk.folder):
                    desk.write_result(desk.folder / BEST_FOLDER, self._snapshot[0].weights)
            desk.reporter.eval(self.step, metrics)
        self.progress = progress

    def checkpoint_if_due(self) -> None:
        """Also with each new best, so that after a resume `best/` is the step that is named."""
        is_due = self.step % self._every == 0
        if is_due or self.step in (self.progress.best_step, self.saved.step):
            self.save()

    def save(self) -> None:
        """The last finished step. All ranks call it: scores that are on their way are gathered."""
        if not self.step or self.saved == self.progress:
            return
        optimiser, teacher_state = self._snapshot
        teacher = teacher_state()
        if desk := self._desk:
            desk.reporter.sync()
            state = {"progress": asdict(self.progress), "updates": optimiser.updates}
            state |= {**desk.constants, "teacher": teacher}
            tensors = {"weights": optimiser.weights, "m": optimiser.m, "v": optimiser.v}
            tensors |= {"reference": desk.reference} if desk.reference else {}
            write = amend_checkpoint if self.saved.step == self.step else save_checkpoint
            with writing(desk.folder):
                write(desk.folder, Checkpoint(self.step, state, tensors))
        self.saved = self.progress
        self._write_result()

    def finish(self) -> None:
        """A run that was killed between its checkpoint and its result gets the result here."""
        if self.saved == self.progress:
            self._write_result()
        self.save()

    def summarise(self, summary: Mapping[str, Any]) -> None:
        if desk := self._desk:
            with writing(desk.folder):
                write_atomically(desk.folder / SUMMARY_FILE, json.dumps(summary, indent=2) + "\n")

    def end(self, summary: Mapping[str, Any]) -> None:
        if self._desk:
            self._desk.reporter.end(summary)
        self.summarise(summary)

    def _write_result(self) -> None:
        if (desk := self._desk) and self.step:
            with writing(desk.folder):
                desk.write_result(desk.folder, self._snapshot[0].weights)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {folder}: {error.strerror or error}. Make room, or mend the "
            "permissions."
        ) from None
