"""The order in which a run draws its problems."""

import itertools
from collections.abc import Callable

import numpy as np

from pmetal.records import Draw


class ProblemStream:
    """Draws problems endlessly, in a new shuffled order for each epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.drawn = 0
        self._size, self._seed = size, seed
        self._epoch, self._order = -1, np.empty(0, int)

    def take(self, count: int, is_due: Callable[[Draw], bool] | None = None) -> list[Draw]:
        """Returns the next `count` draws that are due. Those that are not still use up a number."""
        draws = list(
            itertools.islice(filter(is_due, map(self.at, itertools.count(self.drawn))), count)
        )
        self.drawn = draws[-1].number + 1 if draws else self.drawn
        return draws

    def at(self, number: int) -> Draw:
        epoch, place = divmod(number, self._size)
        if epoch != self._epoch:
            # NumPy promises that this generator's sequence never changes, as resuming needs.
            random = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._epoch, self._order = epoch, random.permutation(self._size)
        return Draw(number, int(self._order[place]))
