"""Decides when to draft and how many tokens, from their measured cost and acceptance rate.

Accepting a draft token saves its own row in a later pass, and its sequence's share of that pass's
fixed cost. The sequences with the most tokens left get the largest shares, because they decide how
many passes remain. So drafts are worth most when few sequences are left, and that is also when a
GPU verifies them almost free.
"""

import itertools
import math
import operator
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from pmetal.engine.sequence import Sequence
from pmetal.engine.speculative.pass_cost import PassCost, fit_cost
from pmetal.ops import device

_PLAIN_PASSES = 3  # are timed before drafting starts, and again whenever the batch has halved
_WINDOW = 8  # drafting pauses if it has lost time over this many passes
_PATIENCE = 2  # or has lost the time of this many plain passes
_REST = 64  # a pause lasts this many times the time that was lost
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
        self._depth = 1  # the tokens that the drafter is asked for
        self._acceptance: defaultdict[Hashable, tuple[float, float]] = defaultdict(lambda: _PRIOR)
        self._times: deque[tuple[int, float]] = deque(maxlen=32)  # rows and seconds, with drafts
        self._plain: deque[float] = deque(maxlen=2 * _PLAIN_PASSES - 1)  # seconds of plain passes
        self._plain_seqs = 0  # in the last of those
        self._drafts: list[_Draft] = []
        self._rows = 0
        self._gains: list[float] = []  # the seconds that each pass since the last pause saved
        self._pause_s = 0.0
        self._retry_seqs = 0  # a pause ends early when the batch has shrunk to this

    def is_on(self, seqs: int) -> bool:
        """Says whether to draft in a pass of this many sequences.

        Otherwise the engine decodes one token ahead, which it cannot do while drafting.
        """
        if not self._plain_seqs / 2 < seqs < 2 * self._plain_seqs:
            self._plain.clear()
        if seqs <= self._retry_seqs:
            self._pause_s = 0.0
        return self._pause_s <= 0 and len(self._plain) >= _PLAIN_PASSES

    def record_plain(self, seqs: int, seconds: float) -> None:
        """Notes the time of a pass without drafts, which is the time that drafting has to beat."""
        self._plain.append(seconds)
        self._plain_seqs = seqs
        self._pause_s -= seconds

    def draft(
        self, seqs: list[Sequence], queue_is_empty: bool, rows: Callable[[int], int]
    ) -> dict[Sequence, list[int]]:
        """Returns the draft tokens whose expected saving most exceeds their cost.

        `rows` gives the rows of a pass of so many tokens. A draft in place of padding is free.
        """
        cost = self._cost(len(seqs))
        fixed = max(0.0, self._baseline(cost, len(seqs)) - cost.each * len(seqs))
        behind = max(seq.remaining for seq in seqs)
        # Far from the limit, it is the stop token that decides which sequence ends last.
        scale = max(_LAG_SCALE, behind / 4) if queue_is_empty else math.inf
        lags = [math.exp((seq.remaining - behind) / scale) for seq in seqs]
        guesses = self.drafter.propose(seqs, [min(self._depth, seq.remaining - 1) for seq in seqs])

        self._drafts = []
        for seq, lag, guessed in zip(seqs, lags, guesses, strict=True):
            worth = cost.each + fixed * lag / sum(lags)
            chances = itertools.accumulate(map(self._chance, guessed), operator.mul)
            savings = [worth * chance for chance in chances]
            self._drafts.append(_Draft(seq, len(seq.ids), guessed, savings, worth))

        # A sequence's savings fall from token to token, so the best n of all are leading tokens.
        ranked = sorted(((x, d) for d in self._drafts for x in d.savings), key=lambda x: -x[0])
        totals = list(itertools.accumulate((saving for saving, _ in ranked), initial=0.0))
        best = max(range(len(totals)), key=lambda n: totals[n] - cost.seconds(rows(len(seqs) + n)))
        for _, draft in ranked[:best]:
            draft.count += 1
        self._rows = rows(len(seqs) + best)
        return {d.seq: [guess.token for guess in d.guesses[: d.count]] for d in self._drafts}

    def record_pass(self, draft_s: float, pass_s: float | None) -> None:
        """Updates the estimates after a pass with drafts, and decides whether to pause.

        `pass_s` is None if the pass was traced, and so took far longer than it will again.
        """
        drafts, self._drafts, saved = self._drafts, [], 0.0
        for draft in drafts:
            written = draft.seq.ids[draft.start :]
            for guess, token in zip(draft.guesses, written, strict=False):  # unverified ones too
                right, tried = self._acceptance[guess.evidence]
                self._acceptance[guess.evidence] = (
                    right * 0.99 + (guess.token == token),
                    tried * 0.99 + 1,
                )
            saved += (len(written) - 1) * draft.worth
        if pass_s is None:
            return
        self._times.append((self._rows, pass_s))
        cost = self._cost(len(drafts))  # fitted times, so that one slow pass decides nothing
        plain_s = self._baseline(cost, len(drafts))
        self._gains.append(saved + plain_s - draft_s - cost.seconds(self._rows))
        self._adapt_depth(drafts, draft_s)
        if self._has_lost(plain_s):
            lost = max(-sum(self._gains), -sum(self._gains[1:]))
            self._pause_s, self._gains = max(_REST * lost, _PLAIN_PASSES * plain_s), []
            # A thinner batch makes verifying cheaper. It does not shorten drafting, nor the time
            # for which the device waits because the host is no longer a pass ahead.
            idle_s = 2 * draft_s + cost.seconds(len(drafts)) - plain_s
            is_cheap = idle_s < sum(sum(draft.savings) for draft in drafts)
            self._retry_seqs = len(drafts) // 2 if is_cheap else 0

    def _adapt_depth(self, drafts: list["_Draft"], draft_s: float) -> None:
        """A draft model takes a pass for each token, which the last one has to pay for."""
        saving = sum(sum(draft.savings[self._depth - 1 :]) for draft in drafts)
        cost = draft_s / self._depth
        if saving >= 1.5 * cost:
            self._depth = min(2 * self._depth, self._most)
        elif saving < cost:
            self._depth = max(self._depth - 1, 1)

    def _has_lost(self, plain_s: float) -> bool:
        """The first pass is left out: in it the drafter also read all that it had missed."""
        del self._gains[1 : -4 * _WINDOW]  # recent savings offset a short run of losses
        recent = self._gains[1:]
        return sum(recent) < (0 if len(recent) >= _WINDOW else -_PATIENCE * plain_s)

    def _chance(self, guess: DraftToken) -> float:
        right, tried = self._acceptance[guess.evidence]
        return _DISCOUNT * right / tried

    def _baseline(self, cost: PassCost, seqs: int) -> float:
        """Returns the seconds of a plain pass of this many sequences."""
        # A GPU runs a plain pass while the host builds the next, so those passes are timed apart.
        # A CPU gains nothing that way, and a second timing would only add noise.
        timed = statistics.median(self._plain) + cost.each * (seqs - self._plain_seqs)
        return min(timed, cost.seconds(seqs)) if device.on_gpu() else cost.seconds(seqs)

    def _cost(self, seqs: int) -> PassCost:
        return fit_cost(self._times or [(seqs, statistics.median(self._plain))])


@dataclass
class _Draft:
    seq: Sequence
    start: int
    guesses: list[DraftToken]
    savings: list[float]  # the seconds that verifying each guess is expected to save
    worth: float  # the seconds that each accepted token saves
    count: int = 0  # how many of the guesses the pass verifies
