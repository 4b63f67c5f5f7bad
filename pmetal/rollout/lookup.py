"""Drafts from text already seen: the prompt, the row, its siblings, the problem's past rollouts."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from pmetal.rollout.rows import Prefix, Row
from pmetal.rollout.speculation import Guess

_ORDERS = (8, 5, 3, 2, 1)  # lengths of context to match, the longest first
_TOKENS_A_PROBLEM = 16_384
_TOKENS = 4_000_000  # in all: 16 MB


class LookupDrafter:
    def __init__(self, limit: int = _TOKENS) -> None:
        self._limit = limit
        self.size = 0  # tokens of past rollouts that are kept
        self._past: OrderedDict[int, list[array[int]]] = OrderedDict()  # by the prompt's hash
        self._tables: dict[Prefix, _Table] = {}  # only for prompts that are being sampled
        self._indexed: dict[Row, int] = {}

    def guess(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[Guess]]:
        for row in rows:
            self._index(row)
        return [
            self._tables[row.prefix].follow(_context(row, len(row.ids)), count)
            for row, count in zip(rows, most, strict=True)
        ]

    def release(self, row: Row) -> None:
        if row.prefix in self._tables:
            self._index(row)
        self._indexed.pop(row, None)
        if not row.prefix.rows:
            self._tables.pop(row.prefix, None)

        problem = hash(row.prefix.prompt.ids)
        rollouts = self._past.setdefault(problem, [])
        self._past.move_to_end(problem)
        rollouts.append(array("i", row.ids))
        self.size += len(row.ids)
        while sum(map(len, rollouts)) > _TOKENS_A_PROBLEM:
            self.size -= len(rollouts.pop(0))
        while self.size > self._limit:
            self.size -= sum(map(len, self._past.popitem(last=False)[1]))

    def _index(self, row: Row) -> None:
        if row.prefix not in self._tables:
            prompt = row.prefix.prompt.ids
            table = self._tables[row.prefix] = _Table()
            table.add((), prompt)
            for rollout in self._past.get(hash(prompt), ()):
                table.add(prompt[-_ORDERS[0] :], rollout)
        known = self._indexed.get(row, 0)
        self._tables[row.prefix].add(_context(row, known), row.ids[known:])
        self._indexed[row] = len(row.ids)


def _context(row: Row, length: int) -> tuple[int, ...]:
    longest = _ORDERS[0]
    own = row.ids[max(0, length - longest) : length]
    return (*row.prefix.prompt.ids[-longest:], *own)[-longest:]


class _Table:
    """What followed each short run of tokens, and how often."""

    def __init__(self) -> None:
        self._next: dict[tuple[int, ...], dict[int, int]] = {}

    def add(self, context: tuple[int, ...], tokens: Sequence[int]) -> None:
        for token in tokens:
            for order in _ORDERS:
                if order <= len(context):
                    counts = self._next.setdefault(context[-order:], {})
                    counts[token] = counts.pop(token, 0) + 1  # the latest goes last, and wins ties
            context = (*context, token)[-_ORDERS[0] :]

    def follow(self, context: tuple[int, ...], most: int) -> list[Guess]:
        guesses: list[Guess] = []
        while len(guesses) < most:
            order = next((n for n in _ORDERS if context[-n:] in self._next), 0)
            if not order:
                break
            counts = self._next[context[-order:]]
            token = max(reversed(counts), key=counts.__getitem__)
            share = counts[token] / (sum(counts.values()) + 1)
            guesses.append(Guess(token, (order, int(share * 4))))
            context = (*context, token)[-_ORDERS[0] :]
        return guesses
