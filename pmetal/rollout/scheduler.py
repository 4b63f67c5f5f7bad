"""Decides which rows are in the batch. It holds no tensors."""

from collections import deque
from dataclasses import dataclass

from pmetal.records import Prompt
from pmetal.rollout.rows import Prefix, Request, Row


@dataclass(frozen=True)
class Budget:
    rows: int = 128
    kv_bytes: float = float("inf")
    token_bytes: float = 0  # of KV, for one position
    row_bytes: float = 0  # what a row costs whatever its length: logits, recurrent state
    prefill_tokens: int = 512  # in one pass, which keeps it short of the GPU's watchdog
    history_bytes: float = 2**28  # of finished turns' KV, kept for the turns that follow


class Scheduler:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting: deque[Row] = deque()
        self.live: list[Row] = []  # in order of admission
        self._prefixes: dict[Prompt, Prefix] = {}

    def add(self, request: Request) -> Row:
        prefix = self._prefixes.setdefault(request.prompt, Prefix(request.prompt))
        prefix.rows += 1
        self.waiting.append(Row(request, prefix))
        return self.waiting[-1]

    def admit(self) -> None:
        """First come, first served. One row always runs, so that nothing waits for ever."""
        while self.waiting and (not self.live or self._fits([*self.live, self.waiting[0]])):
            self.live.append(self.waiting.popleft())

    def remove(self, row: Row) -> None:
        (self.live if row in self.live else self.waiting).remove(row)
        row.prefix.rows -= 1
        if not row.prefix.rows:
            del self._prefixes[row.prefix.prompt]

    def unfilled(self) -> list[Prefix]:
        prefixes = dict.fromkeys(row.prefix for row in self.live)
        return [prefix for prefix in prefixes if prefix.filled < prefix.length]

    def next_chunks(self) -> list[tuple[Prefix, int]]:
        """The next prefill pass: short prompts share one, and a long prompt takes several."""
        chunks, room = [], self.budget.prefill_tokens
        for prefix in self.unfilled():
            if count := min(room, prefix.length - prefix.filled):
                chunks.append((prefix, count))
                room -= count
        return chunks

    def _fits(self, rows: list[Row]) -> bool:
        """Storage is rectangular, and a row is counted at the length that it may reach."""
        prefixes = {row.prefix for row in rows} | {p for p in self._prefixes.values() if p.filled}
        tokens = len(prefixes) * max(prefix.length for prefix in prefixes)
        tokens += len(rows) * max(row.request.max_tokens for row in rows)
        size = tokens * self.budget.token_bytes + len(rows) * self.budget.row_bytes
        return len(rows) <= self.budget.rows and size <= self.budget.kv_bytes
