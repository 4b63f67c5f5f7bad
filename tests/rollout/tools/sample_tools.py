"""Tools and environments that hang, crash, wait for one another and take their time."""

import asyncio
import os
import random
import re
import time
from pathlib import Path

__all__ = ["act", "meet"]


def act(how: str, path: str = "") -> str:
    """Acts.

    Args:
        how: What to do.
        path: A file.
    """
    if how == "hang":
        re.match("(a*)*b", "a" * 64)  # it never releases the GIL
    if how == "crash":
        os._exit(3)
    if how == "touch":
        Path(path).touch()
    while how == "wait" and not Path(path).exists():
        time.sleep(0.01)
    return "x" * 10**7 if how == "flood" else how


_arrived = []


async def meet() -> str:
    """Returns once another call is in progress."""
    _arrived.append(None)
    while len(_arrived) < 2:
        await asyncio.sleep(0.01)
    return "met"


class Tally:
    def reset(self, fault=None, **row):
        if fault == "reset":
            raise KeyError("no such level")
        self.count, self.start = 0, os.getpid() if fault == "unrepeatable" else random.randrange(99)
        return f" From {self.start}."

    def add(self, how: str = "") -> int:
        """Adds one.

        Args:
            how: What to do first.
        """
        act(how)
        self.count += 1
        return self.count

    async def get_reward(self):
        return self.count


class Dice:
    """Its results are seeded, and its timing is not."""

    def reset(self, **row):
        self.total = 0
        return f"Beat {random.randrange(10)}."

    def roll(self) -> int:
        """Rolls."""
        time.sleep(random.SystemRandom().random() / 20)
        self.total += random.randrange(6)
        return self.total


def total(environments):
    assert all(isinstance(environment, Dice) for environment in environments)
    return [environment.total for environment in environments]
