"""Decides how much to draft, from what drafts are measured to cost and to win on this device.

A pass takes `fixed + each * positions` seconds. A drafted token costs `each`. If it is accepted
it saves `each`, and also its seq's share of `fixed`, which falls on the seqs that are furthest
behind, since they decide how many passes are left.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmetal.engine.sequence import Sequence

_TRIAL = 8  # passes, after which drafting stops if it has lost time
_LONGEST_REST = 512  # passes
_LAG_SCALE = 6.0  # tokens; a seq that is this far ahead counts for 1/e
# A guess that is left out is still checked, so caution costs no knowledge.
_PRIOR = (1.0, 4.0)  # right, of tried
_DISCOUNT = 0.85  # on each guess's chance: a lead that is won does not always save a pass


@dataclass(frozen=True)
class Guess:
    token: int
    evidence: Hashable  # guesses with equal evidence are taken to be equally likely


class Drafter(Protocol):
    def guess(self, seqs: list[Sequence], most: list[int]) -> list[list[Guess]]:
        """For each seq, up to `most` tokens that may come next."""

    def release(self, seq: Sequence) -> None:
        """The seq has finished."""


class Speculation:
    def __init__(self, drafter: Drafter, most: int) -> None:
        self.drafter, self._most = drafter, most
        self._record: defaultdict[Hashable, tuple[float, float]] = defaultdict(lambda: _PRIOR)
        self._timings: deque[tuple[int, float]] = deque(maxlen=64)  # positions, seconds
        self._open: list[_Draft] = []
        self._gains: list[float] = []  # seconds, for each pass of this trial
        self._rest, self._next_rest = 0, 4 * _TRIAL

    def is_on(self) -> bool:
        """Asked once a pass. A rest lets the engine queue passes ahead, which drafting cannot."""
        self._rest = max(0, self._rest - 1)
        return not self._rest

    def draft(self, seqs: list[Sequence], queue_is_empty: bool) -> dict[Sequence, list[int]]:
        fixed, each = self._costs()
        behind = max(seq.room for seq in seqs)
        lags = [math.exp((seq.room - behind) / _LAG_SCALE) if queue_is_empty else 1 for seq in seqs]
        guesses = self.drafter.guess(seqs, [min(self._most, seq.room - 1) for seq in seqs])
        self._open = []
        for seq, lag, guessed in zip(seqs, lags, guesses, strict=True):
            worth = each + fixed * lag / sum(lags)
            chances = np.cumprod([self._chance(guess) for guess in guessed])
            count = int((chances * worth > each).sum())
            self._open.append(_Draft(seq, len(seq.ids), guessed, count, worth))
        return {d.seq: [guess.token for guess in d.guesses[: d.count]] for d in self._open}

    def settle(self, idle_s: float, pass_s: float) -> None:
        """After the pass. The device was idle for `idle_s`, while the host drafted and queued."""
        self._timings.append((sum(1 + draft.count for draft in self._open), pass_s))
        each, gain = self._costs()[1], -idle_s
        for draft in self._open:
            written = draft.seq.ids[draft.start :]
            for guess, token in zip(draft.guesses, written, strict=False):  # those left out too
                right, tried = self._record[guess.evidence]
                self._record[guess.evidence] = (
                    right * 0.99 + (guess.token == token),
                    tried * 0.99 + 1,
                )
            gain += (len(written) - 1) * draft.worth - draft.count * each
        self._open = []

        self._gains.append(gain)
        if len(self._gains) >= _TRIAL and sum(self._gains) < 0:
            self._rest, self._gains = self._next_rest, []
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
        elif len(self._gains) == 4 * _TRIAL:  # what it has won carries it over a dry stretch
            self._gains, self._next_rest = self._gains[2 * _TRIAL :], 4 * _TRIAL

    def _chance(self, guess: Guess) -> float:
        right, tried = self._record[guess.evidence]
        return _DISCOUNT * right / tried

    def _costs(self) -> tuple[float, float]:
        """A line through the recent passes. Until their sizes vary, it leans on 16 : 1."""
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
    guesses: list[Guess]
    count: int  # of the guesses that the pass checks
    worth: float  # seconds, for each one accepted
