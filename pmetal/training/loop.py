"""The training loop. There is one, for every algorithm, policy, source of problems and rank."""

import time
from dataclasses import dataclass

from pmetal.evaluation.evaluator import Evaluator
from pmetal.objective.batch import minibatches
from pmetal.ops import device
from pmetal.training.journal import Journal
from pmetal.training.lesson import Teacher
from pmetal.training.stopping import Stopper, StopRequested
from pmetal.training.update import Updater


@dataclass(frozen=True)
class Loop:
    teacher: Teacher
    updater: Updater
    evaluator: Evaluator | None
    journal: Journal
    stopper: Stopper
    max_length: int

    def run(self, total_steps: int) -> None:
        self._close(self.journal.step)
        for step in range(self.journal.step + 1, total_steps + 1):
            self._stop_together()
            began = time.perf_counter()
            with self.stopper.interruptible():
                self.journal.activity("sampling")
                # Problem -> Group -> ScoredGroup and its advantages, in experience.py
                lesson = self.teacher.lesson(step)
                self.journal.activity("updating")
                batches = minibatches(  # -> Batch
                    lesson.groups, lesson.advantages, self.updater.algorithm, self.max_length
                )
                metrics = self.updater.step(batches, step)  # -> new weights, and metrics
            metrics["time/step_s"] = time.perf_counter() - began
            metrics["memory/peak_gb"] = device.peak_bytes() / 1e9

            self.journal.record(lesson, metrics)
            self._close(step)

    def _close(self, step: int) -> None:
        if self.evaluator and self.evaluator.is_due(step) and not self.journal.is_evaluated:
            with self.stopper.interruptible():
                self.journal.activity("evaluating")
                metrics = self.evaluator.measure(step)
            self.journal.record_evaluation(metrics)
        self.journal.checkpoint_if_due()

    def _stop_together(self) -> None:
        if reasons := [r for r in self.updater.world.gather(self.stopper.poll()) if r]:
            self.stopper.reason = reasons[0]
            raise StopRequested
