"""Scores groups in the background, while the caller's thread is busy with the model."""

import asyncio
import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Self

from pmetal.errors import InputError
from pmetal.records import Group, Problem, Score, ScoredGroup
from pmetal.rewards.math.accuracy import Accuracy
from pmetal.rewards.reward import Progress, Verdict, Weighted
from pmetal.threads import LoopThread

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 3  # for each reward


class Scorer:
    """One thread with an event loop, from which each reward drives its own worker process."""

    def __init__(self, rewards: Sequence[Weighted]) -> None:
        self.rewards = tuple(rewards)
        # The rewards that say how well the task was done. If the form is all there is, it counts.
        unpenalised = [r for r in rewards if r.name != "overlong"]
        content = [r for r in unpenalised if r.name not in ("format", "repetition")]
        self.task_rewards = content or unpenalised
        graders = (r.reward for r in rewards if isinstance(r.reward, Accuracy))
        self._grader = next(graders, None) or Accuracy()
        self._warnings: Counter[str] = Counter()
        self._timed_until = 0.0
        self._loop = LoopThread("scorer")
        for reward in (self._grader, *(weighted.reward for weighted in self.rewards)):
            self._loop.resources.callback(reward.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, group: Group, step: int, max_steps: int) -> Future[ScoredGroup]:
        """Returns at once. Steps count from 1."""
        return self._loop.start(self._score(group, Progress(step, max_steps)))

    def check(self, problems: Sequence[Problem], skip_bad_rows: bool = False) -> list[int]:
        """Finds before training what would fail during it. Returns the rows to skip."""
        faults: dict[int, str] = {}
        for weighted in self.rewards:
            faults |= self._loop.start(weighted.reward.check(problems)).result()
        if faults:
            first = min(faults)
            fault = f"{problems[first].origin or f'Row {first + 1}'}: {faults[first]}"
            if not skip_bad_rows:
                raise InputError(
                    f"{fault}. Mend it, choose another --response-column, or pass "
                    f"--skip-bad-rows to leave out such rows ({len(faults)} of {len(problems)})."
                )
            logger.warning("Skipping %d rows that cannot be graded. First: %s.", len(faults), fault)
        return sorted(faults)

    def vote(self, extracted: Sequence[str | None]) -> int | None:
        """The index of an answer in the largest class of equal ones; the earliest wins a tie."""
        return self._loop.start(self._grader.vote(extracted)).result()

    def close(self) -> None:
        """Cancels what is unfinished, and kills the workers."""
        self._loop.close()

    async def _score(self, group: Group, progress: Progress) -> ScoredGroup:
        started = time.perf_counter()
        terms = await asyncio.gather(*(r.reward.score(group, progress) for r in self.rewards))
        scores = tuple(self._combine(group, verdicts) for verdicts in zip(*terms, strict=True))
        for name, failure in {n: f for score in scores for n, f in score.failures.items()}.items():
            self._warn(name, failure)

        logged = defaultdict(list)
        for name, value in (pair for term in terms for v in term for pair in v.metrics):
            logged[name].append(value)
        metrics = {name: statistics.mean(values) for name, values in logged.items()}
        # Time that groups share is counted once, so that a step's seconds can be summed.
        started, self._timed_until = max(started, self._timed_until), time.perf_counter()
        return ScoredGroup(group, scores, self._timed_until - started, metrics)

    def _combine(self, group: Group, verdicts: Sequence[Verdict]) -> Score:
        pairs = list(zip(self.rewards, verdicts, strict=True))
        origin = group.problem.origin or f"row {group.draw.index + 1}"
        failures = {r.name: f"{origin}: {v.failure}" for r, v in pairs if v.failure}
        total = sum(parts) if (parts := _weighted(pairs)) and not failures else None
        if total is not None and not math.isfinite(total):
            largest, _ = max(pairs, key=lambda pair: abs(pair[0].weight * (pair[1].value or 0)))
            total, failures = None, {largest.name: f"{origin}: the weighted sum overflowed"}
        task = _weighted([pair for pair in pairs if pair[0] in self.task_rewards])
        return Score(
            total,
            terms={r.name: v.value for r, v in pairs},
            failures=failures,
            extracted=next((v.extracted for v in verdicts if v.extracted), None),
            task_total=None if total is None or not task else sum(task),
            extra={name: value for v in verdicts for name, value in v.extra.items()},
        )

    def _warn(self, name: str, failure: str) -> None:
        self._warnings[name] += 1
        if self._warnings[name] <= _MOST_WARNINGS:
            last = self._warnings[name] == _MOST_WARNINGS
            more = " Its further failures are only counted." if last else ""
            logger.warning(
                "Reward %s failed on %s. That completion is left out.%s", name, failure, more
            )


def _weighted(pairs: Sequence[tuple[Weighted, Verdict]]) -> list[float]:
    return [term.weight * verdict.value for term, verdict in pairs if verdict.value is not None]
