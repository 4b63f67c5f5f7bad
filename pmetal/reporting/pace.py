"""Estimates a run's remaining time. Steps and evaluations are timed separately."""

import time
from collections import deque
from statistics import fmean

from pmetal.reporting.facts import RunFacts


class Pace:
    def __init__(self, run: RunFacts) -> None:
        self._total = run.total_steps
        self._every = run.config.get("eval_every") or run.total_steps
        self._mark = time.monotonic()
        self._steps_s: deque[float] = deque(maxlen=20)
        self._evaluation_s = 0.0
        self._step = self._evaluated_step = run.resumed_step

    def stepped(self, step: int) -> None:
        self._steps_s.append(self._lap())
        self._step = step

    def evaluated(self, step: int) -> None:
        self._evaluation_s, self._evaluated_step = self._lap(), step

    def seconds_left(self) -> float | None:
        """Returns the estimate, or None before the first step and after the last."""
        # The times are copied, because the live panel calls this from its own thread.
        steps, recent = self._total - self._step, list(self._steps_s)
        if steps <= 0 or not recent:
            return None
        first = max(self._step, self._evaluated_step + 1)
        evaluations = 1 + (self._total - 1) // self._every - (first - 1) // self._every
        return steps * fmean(recent) + evaluations * self._evaluation_s

    def _lap(self) -> float:
        began, self._mark = self._mark, time.monotonic()
        return self._mark - began
