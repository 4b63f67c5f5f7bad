"""`--curriculum`: spends samples on the problems that have something to teach."""

from typing import Any

from pmetal.records import Draw

_LONGEST_WAIT = 16  # epochs


class Curriculum:
    """Makes a problem wait some epochs after a group with no reward variance.

    The wait doubles with each such group in a row, up to a limit, so every problem comes again. A
    problem that is always solved waits twice as long as one that never is, which the policy may
    yet learn.
    """

    def __init__(self, problems: int, halves_groups: bool) -> None:
        self._problems, self.halves_groups = problems, halves_groups
        self._waits: dict[int, tuple[int, int]] = {}  # by problem: its wait, and the epoch it ends

    def is_due(self, draw: Draw) -> bool:
        _, due = self._waits.get(draw.index, (0, 0))
        return draw.number // self._problems >= due

    def starts_with_half(self, draw: Draw) -> bool:
        """Half a group is tried first, unless the problem's last group had reward variance."""
        return self.halves_groups and (draw.number < self._problems or draw.index in self._waits)

    def observe(self, draw: Draw, has_variance: bool, is_solved: bool) -> None:
        earlier, _ = self._waits.pop(draw.index, (0, 0))
        if not has_variance:
            wait = min(_LONGEST_WAIT, max(2 * earlier, 8 if is_solved else 4))
            self._waits[draw.index] = wait, draw.number // self._problems + wait

    @property
    def waiting_share(self) -> float:
        return len(self._waits) / self._problems

    def state(self) -> list[list[int]]:
        return [[index, *wait] for index, wait in self._waits.items()]

    def restore(self, state: Any) -> None:
        self._waits = {index: (wait, due) for index, wait, due in state}
