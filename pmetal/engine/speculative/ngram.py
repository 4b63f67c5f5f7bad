"""Proposes draft tokens by n-gram lookup, with no draft model."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable

from pmetal.engine.sequence import Prefix, Sequence
from pmetal.engine.speculative.speculation import DraftToken

_ORDERS = (8, 5, 3, 2, 1)  # lengths of context to match, the longest first
_TOKENS_PER_PROMPT = 16_384
_TOKENS = 4_000_000  # over all prompts, which is 16 MB


class NgramDrafter:
    """Looks up n-grams in the prompt, and in its current and earlier completions."""

    def __init__(self, limit: int = _TOKENS) -> None:
        self._limit = limit
        self.size = 0  # tokens of past rollouts that are kept
        self._past: OrderedDict[int, list[array[int]]] = OrderedDict()  # by the prompt's hash
        self._tables: dict[Prefix, _NgramTable] = {}  # only for prompts that are being sampled
        self._indexed: dict[Sequence, int] = {}

    def propose(self, seqs: list[Sequence], most: list[int]) -> list[list[DraftToken]]:
        for seq in seqs:
            self._index(seq)
        return [
            self._tables[seq.prefix].follow(_context(seq, len(seq.ids)), count)
            for seq, count in zip(seqs, most, strict=True)
        ]

    def release(self, seq: Sequence) -> None:
        if seq.prefix in self._tables:
            self._index(seq)
        self._indexed.pop(seq, None)
        if not seq.prefix.seqs:
            self._tables.pop(seq.prefix, None)

        problem = hash(seq.prefix.prompt.ids)
        rollouts = self._past.setdefault(problem, [])
        self._past.move_to_end(problem)
        rollouts.append(array("i", seq.ids))
        self.size += len(seq.ids)
        while sum(map(len, rollouts)) > _TOKENS_PER_PROMPT:
            self.size -= len(rollouts.pop(0))
        while self.size > self._limit:
            self.size -= sum(map(len, self._past.popitem(last=False)[1]))

    def _index(self, seq: Sequence) -> None:
        if seq.prefix not in self._tables:
            prompt = seq.prefix.prompt.ids
            table = self._tables[seq.prefix] = _NgramTable()
            table.add((), prompt)
            for rollout in self._past.get(hash(prompt), ()):
                table.add(prompt[-_ORDERS[0] :], rollout)
        known = self._indexed.get(seq, 0)
        self._tables[seq.prefix].add(_context(seq, known), seq.ids[known:])
        self._indexed[seq] = len(seq.ids)


def _context(seq: Sequence, length: int) -> tuple[int, ...]:
    longest = _ORDERS[0]
    own = seq.ids[max(0, length - longest) : length]
    return (*seq.prefix.prompt.ids[-longest:], *own)[-longest:]


class _NgramTable:
    """Counts how often each token followed each n-gram."""

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], dict[int, int]] = {}

    def add(self, context: tuple[int, ...], tokens: Iterable[int]) -> None:
        for token in tokens:
            for order in _ORDERS:
                if order <= len(context):
                    counts = self._next.setdefault(context[-order:], {})
                    # Reinserted, so that the latest wins among equal counts.
                    counts[token] = counts.pop(token, 0) + 1
            context = (*context, token)[-_ORDERS[0] :]

    def follow(self, context: tuple[int, ...], most: int) -> list[DraftToken]:
        guesses: list[DraftToken] = []
        while len(guesses) < most:
            order = next((n for n in _ORDERS if context[-n:] in self._next), 0)
            if not order:
                break
            counts = self._next[context[-order:]]
            token = max(reversed(counts), key=counts.__getitem__)
            share = counts[token] / (sum(counts.values()) + 1)
            guesses.append(DraftToken(token, (order, int(share * 4))))
            context = (*context, token)[-_ORDERS[0] :]
        return guesses
