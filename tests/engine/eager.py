"""Forces speculation in tests. A random model's drafts would never be worth their cost."""

from pmetal.commands import engine
from pmetal.engine.speculative.pass_cost import PassCost
from pmetal.engine.speculative.speculation import Speculation


class Eager(Speculation):
    """Verifies every draft token, whatever it costs. With `pauses`, it pauses regularly."""

    def __init__(self, drafter, most, pauses=False):
        super().__init__(drafter, most)
        self.pauses, self.asked = pauses, 0
        self._depth = most

    def is_on(self, seqs):
        self.asked += 1
        return not self.pauses or self.asked % 7 < 3

    def _cost(self, seqs):
        return PassCost(1.0, 0.0, {})

    def _baseline(self, cost, seqs):
        return 1.0

    def _adapt_depth(self, drafts, draft_s):
        pass


def draft_every_guess(monkeypatch):
    monkeypatch.setattr(engine, "Speculation", Eager)
