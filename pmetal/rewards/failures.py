"""Ends a run whose reward keeps failing, while tolerating occasional failures."""

from collections import Counter
from collections.abc import Sequence

from pmetal.errors import RunError
from pmetal.records import ScoredGroup

_STEPS = 3
_LIMITS = {"task": "--task-timeout", "accuracy": None}  # no flag raises SymPy's time limit


class FailureStreak:
    """Raises once a reward has failed on half or more of the completions for 3 steps in a row."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}

    def observe(self, groups: Sequence[ScoredGroup]) -> None:
        failures = [score.failures for group in groups for score in group.scores]
        if not failures:
            return
        counts = Counter(name for failed in failures for name in failed)
        self._steps = {
            name: self._steps.get(name, 0) + 1
            for name, count in counts.items()
            if 2 * count >= len(failures)
        }
        for name, steps in self._steps.items():
            if steps >= _STEPS:
                latest = next(failed[name] for failed in reversed(failures) if name in failed)
                limit = _LIMITS.get(name, "--reward-timeout")
                more_time = f", or raise {limit} if it timed out" if limit else ""
                raise RunError(
                    f"Reward {name} failed on half or more of the completions for {steps} steps "
                    f"in a row. The latest failure: {latest}. Fix the cause{more_time}."
                )
