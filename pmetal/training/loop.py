"""The training loop. Every algorithm, model, source of problems and rank runs this one."""

import time
from dataclasses import dataclass, replace

from pmetal.evaluation.evaluator import Evaluator
from pmetal.objective.advantages import advantages
from pmetal.objective.batch import minibatches
from pmetal.ops import device
from pmetal.records import Metrics, ProblemScore
from pmetal.training.recorder import Recorder
from pmetal.training.rollout_buffer import RolloutBuffer
from pmetal.training.sft import SupervisedExamples
from pmetal.training.signals import Stopper, StopRequested
from pmetal.training.step_data import StepData
from pmetal.training.success import check_new_weights, check_rewards, check_success
from pmetal.training.update import Updater


@dataclass(frozen=True)
class Loop:
    source: RolloutBuffer | SupervisedExamples
    updater: Updater
    evaluator: Evaluator | None
    recorder: Recorder
    stopper: Stopper
    max_completion_length: int

    def run(self, total_steps: int) -> None:
        self._evaluate_and_save(self.recorder.step)
        for step in range(self.recorder.step + 1, total_steps + 1):
            self._stop_if_any_rank_must()
            if isinstance(self.source, RolloutBuffer):
                self.rl_step(self.source, step)
            else:
                self.sft_step(self.source, step)
            check_success(self.recorder.initial, self.recorder.state, has_ended=False)
            self._evaluate_and_save(step)

    def rl_step(self, buffer: RolloutBuffer, step: int) -> None:
        began, scale = time.perf_counter(), self.updater.algorithm.scale_rewards
        with self.stopper.interruptible():
            self.recorder.activity("sampling")
            # 1. Draw problems.
            pending = buffer.draw_problems(step)
            # 2. Sample a group of completions for each.
            pending = buffer.sample(pending, step)
            # 3. Score them. The rewards began on each group as soon as it was sampled.
            scored = buffer.score(pending)
            check_rewards(scored)
            kept = buffer.select(scored, step)  # dynamic sampling drops zero-variance groups
            # 4. Compute each completion's advantage within its group.
            data = StepData(
                groups=[one.group for one in kept],
                advantages=[advantages([s.total for s in one.scores], scale) for one in kept],
                metrics=buffer.metrics(pending, kept, step),
                tokens=sum(one.group.tokens for one in scored),
                scored=kept,
                first_draws=buffer.problem_scores(scored, is_first=True),
                later_draws=buffer.problem_scores(scored, is_first=False),
            )
            # 5. Update the weights.
            update = self._update(data, step, began)
        # 6. Record the step. A signal waits for this, so that logs and checkpoints agree.
        self.recorder.record(data, update)

    def sft_step(self, examples: SupervisedExamples, step: int) -> None:
        began = time.perf_counter()
        with self.stopper.interruptible():
            data = examples.next_step()
            update = self._update(data, step, began)
        loss = [] if update["update/skipped"] else [ProblemScore(step, update["loss"] or 0)]
        is_first = (data.metrics["epoch"] or 0) <= 1
        data = replace(data, first_draws=loss) if is_first else replace(data, later_draws=loss)
        self.recorder.record(data, update)

    def _update(self, data: StepData, step: int, began: float) -> Metrics:
        self.recorder.activity("updating")
        algorithm = self.updater.algorithm
        weights = data.advantages
        if self.updater.teacher:  # who also teaches the completions that no reward scored
            weights = [[advantage or 0.0 for advantage in of_group] for of_group in weights]
        batches = minibatches(data.groups, weights, algorithm, self.max_completion_length)
        metrics = self.updater.step(batches, step)
        check_new_weights(self.updater.policy, data.groups[0])
        return metrics | {
            "time/step_s": time.perf_counter() - began,
            "memory/peak_gb": device.peak_bytes() / 1e9,
        }

    def _evaluate_and_save(self, step: int) -> None:
        if self.evaluator and self.evaluator.is_due(step) and not self.recorder.is_evaluated:
            with self.stopper.interruptible():
                self.recorder.activity("evaluating")
                evaluation = self.evaluator.evaluate(step)
            self.recorder.record_evaluation(evaluation)
        if self.updater.world.gather(self.recorder.is_checkpoint_due)[0]:  # rank 0's clock decides
            self.recorder.save()

    def _stop_if_any_rank_must(self) -> None:
        if reasons := [r for r in self.updater.world.gather(self.stopper.poll()) if r]:
            self.stopper.reason = reasons[0]
            raise StopRequested
