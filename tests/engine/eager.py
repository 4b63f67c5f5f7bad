"""A random model's text does not repeat, so by the clock no draft would be worth its cost."""

from pmetal.commands import engine
from pmetal.engine.speculative.speculation import Speculation


class Eager(Speculation):
    """Checks every guess, whatever the clock says; on and off by turns if `rests`."""

    def __init__(self, drafter, most, rests=False):
        super().__init__(drafter, most)
        self.rests, self.asked = rests, 0

    def is_on(self):
        self.asked += 1
        return not self.rests or self.asked % 7 < 3

    def _costs(self):
        return 1.0, 0.0


def draft_every_guess(monkeypatch):
    monkeypatch.setattr(engine, "Speculation", Eager)
