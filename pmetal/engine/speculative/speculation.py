"""Decides how many tokens to draft, from their measured cost and acceptance rate.

A forward pass is modelled as taking `fixed + each * positions` seconds. Verifying a draft token
costs `each`. Accepting one saves `each`, plus its sequence's share of `fixed`. The sequences with
the most tokens left get the largest shares, because they decide how many passes remain.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmetal.engine.sequence import Sequence

_WINDOW = 8  # drafting pauses if it has lost time over this many passes
_LONGEST_PAUSE = 512  # passes
_LAG_SCALE = 6.0  # a sequence this many tokens ahead gets 1/e of the slowest one's share
# The prior acceptance rate is low. That does not slow learning, because a proposal that is not
# verified is still compared with the sampled token.
_PRIOR = (1.0, 4.0)  # accepted, proposed
_DISCOUNT = 0.85  # lowers each acceptance rate: an accepted token may not save a pass


@dataclass(frozen=True)
class DraftToken:
    """A proposed token."""

    token: int
    evidence: Hashable  # tokens with equal evidence share one estimate of the acceptance rate


class Drafter(Protocol):
    def propose(self, seqs: list[Sequence], most: list[int]) -> list[list[DraftToken]]:
        """Returns up to `most[i]` draft tokens for sequence i."""

    def release(self, seq: Sequence) -> None:
        """Frees what is held for a finished sequence."""


class Speculation:
    """Chooses the draft tokens that are worth verifying, and pauses drafting if it loses time."""

    def __init__(self, drafter: Drafter, most: int) -> None:
        self.drafter, self._most = drafter, most
        self._acceptance: defaultdict[Hashable, tuple[float, float]] = defaultdict(lambda: _PRIOR)
        self._timings: deque[tuple[int, float]] = deque(maxlen=64)  # positions, seconds
        self._drafts: list[_Draft] = []
        self._gains: list[float] = []  # the seconds that each recent pass saved
        self._pause, self._next_pause = 0, 4 * _WINDOW

    def is_on(self) -> bool:
        """Says whether to draft in this pass. Call it once a pass, since it counts down a pause.

        During a pause the engine decodes one token ahead, which it cannot do while drafting.
        """
        self._pause = max(0, self._pause - 1)
        return not self._pause

    def draft(self, seqs: list[Sequence], queue_is_empty: bool) -> dict[Sequence, list[int]]:
        """Returns each sequence's draft tokens whose expected saving exceeds their cost."""
        fixed, each = self._costs()
        behind = max(seq.remaining for seq in seqs)
        lags = [
            math.exp((seq.remaining - behind) / _LAG_SCALE) if queue_is_empty else 1 for seq in seqs
        ]
        guesses = self.drafter.propose(seqs, [min(self._most, seq.remaining - 1) for seq in seqs])
        self._drafts = []
        for seq, lag, guessed in zip(seqs, lags, guesses, strict=True):
            worth = each + fixed * lag / sum(lags)
            chances = np.cumprod([self._chance(guess) for guess in guessed])
            count = int((chances * worth > each).sum())
            self._drafts.append(_Draft(seq, len(seq.ids), guessed, count, worth))
        return {d.seq: [guess.token for guess in d.guesses[: d.count]] for d in self._drafts}

    def record_pass(self, idle_s: float, pass_s: float) -> None:
        """Updates the cost and acceptance estimates after a pass, and decides whether to pause.

        `idle_s` is how long the device waited while the host drafted and built the pass.
        """
        self._timings.append((sum(1 + draft.count for draft in self._drafts), pass_s))
        each, gain = self._costs()[1], -idle_s
        for draft in self._drafts:
            written = draft.seq.ids[draft.start :]
            for guess, token in zip(draft.guesses, written, strict=False):  # unverified ones too
                right, tried = self._acceptance[guess.evidence]
                self._acceptance[guess.evidence] = (
                    right * 0.99 + (guess.token == token),
                    tried * 0.99 + 1,
                )
            gain += (len(written) - 1) * draft.worth - draft.count * each
        self._drafts = []

        self._gains.append(gain)
        if len(self._gains) >= _WINDOW and sum(self._gains) < 0:
            self._pause, self._gains = self._next_pause, []
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        elif len(self._gains) == 4 * _WINDOW:  # recent savings offset a short run of losses
            self._gains, self._next_pause = self._gains[2 * _WINDOW :], 4 * _WINDOW

    def _chance(self, guess: DraftToken) -> float:
        right, tried = self._acceptance[guess.evidence]
        return _DISCOUNT * right / tried

    def _costs(self) -> tuple[float, float]:
        """Fits `fixed` and `each` to the recent passes, with a prior ratio of 16 to 1."""
        if not self._timings:
            return 16.0, 1.0
        positions, seconds = np.array(self._timings).T
        size, time = positions.mean(), seconds.mean()
        prior, doubt = time / (16 + size), (size / 2) ** 2
        spread = positions - size
        each = (spread @ (seconds - time) + doubt * prior) / (spread @ spread + doubt)
        each = min(max(each, prior / 8), time / size)
        return time - each * size, each


@dataclass(frozen=True)
class _Draft:
    seq: Sequence
    start: int
    guesses: list[DraftToken]
    count: int  # how many of them the pass verifies
    worth: float  # the seconds that each accepted token saves
