"""Scores groups in the background, while the caller's thread is busy with the model."""

import asyncio
import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal, Self

from pmetal.errors import InputError
from pmetal.masking import mask_secrets
from pmetal.records import Group, Problem, Score, ScoredGroup
from pmetal.rewards.function import UserFunction
from pmetal.rewards.math.accuracy import Accuracy
from pmetal.rewards.reward import Progress, Ungradable, Verdict, Weighted
from pmetal.threads import LoopThread

logger = logging.getLogger(__name__)

_MAX_WARNINGS = 3  # for each reward


class Scorer:
    """Runs the rewards on an event loop in a background thread, and sums their weighted values."""

    def __init__(self, rewards: Sequence[Weighted]) -> None:
        self.rewards = tuple(rewards)
        # The task's rewards are all but the length and format terms. If the user chose only format
        # rewards, then the format is the task.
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

    @property
    def reward_input(self) -> Literal["strings", "messages"] | None:
        """What users' functions receive, or None if there are none. It is valid after `check`."""
        functions = [r.reward for r in self.rewards if isinstance(r.reward, UserFunction)]
        if not functions:
            return None
        return "messages" if functions[0].as_messages else "strings"

    def submit(
        self, group: Group, step: int, max_steps: int, origins: Sequence[str] = ()
    ) -> Future[ScoredGroup]:
        """Starts scoring a group, and returns at once. Steps count from 1.

        If the completions were read from separate rows, `origins` names those rows for failures.
        """
        origin = group.problem.origin or f"row {group.draw.index + 1}"
        origins = origins or [origin] * len(group.completions)
        return self._loop.start(self._score(group, Progress(step, max_steps), origins))

    def check(self, problems: Sequence[Problem], skip_bad_rows: bool = False) -> list[int]:
        """Checks the rewards against the rows, and returns the indices of the rows to skip.

        Call it for the held-out rows too before anything is scored, since one conversation among
        them means that users' functions receive messages for every row.
        """
        faults: dict[int, str] = {}
        for weighted in self.rewards:
            faults |= self._loop.start(weighted.reward.check(problems)).result()
        skipped = sorted(faults)
        if ungradable := [at for at in skipped if isinstance(faults[at], Ungradable)]:
            logger.warning(
                "Skipping %d of %d rows, since %s. The first is %s.",
                *(len(ungradable), len(problems), faults[ungradable[0]]),
                problems[ungradable[0]].origin,
            )
        if faults := {at: why for at, why in faults.items() if not isinstance(why, Ungradable)}:
            first = min(faults)
            fault = f"{problems[first].origin or f'Row {first + 1}'}: {faults[first]}"
            if not skip_bad_rows:
                raise InputError(
                    f"{fault}. Fix it, choose another --response-column, or pass "
                    f"--skip-bad-rows to leave out such rows ({len(faults)} of {len(problems)})."
                )
            logger.warning("Skipping %d rows that cannot be graded. First: %s.", len(faults), fault)
        return skipped

    def vote(self, extracted: Sequence[str | None]) -> int | None:
        """Returns the index of the majority answer. In a tie, the earliest answer wins."""
        return self._loop.start(self._grader.vote(extracted)).result()

    def close(self) -> None:
        """Cancels unfinished scoring, and kills the worker processes."""
        self._loop.close()

    async def _score(self, group: Group, progress: Progress, origins: Sequence[str]) -> ScoredGroup:
        started = time.perf_counter()
        terms = await asyncio.gather(*(r.reward.score(group, progress) for r in self.rewards))
        scores = tuple(
            self._combine(origin, rest) for origin, *rest in zip(origins, *terms, strict=True)
        )
        for name, failure in {n: f for score in scores for n, f in score.failures.items()}.items():
            self._warn(name, failure)

        logged = defaultdict(list)
        for name, value in (pair for term in terms for v in term for pair in v.metrics):
            logged[name].append(value)
        metrics = {name: statistics.mean(values) for name, values in logged.items()}
        # Groups are scored concurrently. Overlapping time counts once, so that the seconds add up.
        started, self._timed_until = max(started, self._timed_until), time.perf_counter()
        return ScoredGroup(group, scores, self._timed_until - started, metrics)

    def _combine(self, origin: str, verdicts: Sequence[Verdict]) -> Score:
        pairs = list(zip(self.rewards, verdicts, strict=True))
        failures = {r.name: f"{origin}: {mask_secrets(v.failure)}" for r, v in pairs if v.failure}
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
        if self._warnings[name] <= _MAX_WARNINGS:
            last = self._warnings[name] == _MAX_WARNINGS
            more = " Its further failures are only counted." if last else ""
            logger.warning(
                "Reward %s failed on %s. That completion is left out.%s", name, failure, more
            )


def _weighted(pairs: Sequence[tuple[Weighted, Verdict]]) -> list[float]:
    return [term.weight * verdict.value for term, verdict in pairs if verdict.value is not None]
