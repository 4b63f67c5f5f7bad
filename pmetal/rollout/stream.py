"""The order in which a run draws its problems."""

import numpy as np

from pmetal.records import Draw


class ProblemStream:
    """Draws problems endlessly, in a new shuffled order for each epoch."""

    def __init__(self, size: int, seed: int) -> None:
        self.drawn = 0
        self._size, self._seed = size, seed
        self._epoch, self._order = -1, np.empty(0, int)

    def take(self, count: int) -> list[Draw]:
        numbers = range(self.drawn, self.drawn + count)
        self.drawn += count
        return [self.at(number) for number in numbers]

    def at(self, number: int) -> Draw:
        epoch, place = divmod(number, self._size)
        if epoch != self._epoch:
            # NumPy promises that this generator's sequence never changes, as resuming needs.
            random = np.random.RandomState([*divmod(self._seed, 2**32), epoch])
            self._epoch, self._order = epoch, random.permutation(self._size)
        return Draw(number, int(self._order[place]))
