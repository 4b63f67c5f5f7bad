"""Decides which seqs are in the batch. It holds no tensors."""

from collections import deque
from dataclasses import dataclass, replace

from pmetal.engine.sequence import Prefix, Request, Sequence
from pmetal.records import Prompt


@dataclass(frozen=True)
class Budget:
    max_seqs: int = 128
    kv_bytes: float = float("inf")
    token_bytes: float = 0  # of KV, for one position
    seq_bytes: float = 0  # what a seq costs whatever its length: logits, recurrent state
    prefill_tokens: int = 512  # in one pass, which keeps it short of the GPU's watchdog
    prefix_cache_bytes: float = 2**28  # of finished turns' KV, kept for the turns that follow
    max_model_len: int = 2**62  # the model's context: the most tokens of a prompt and a completion


class Scheduler:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting: deque[Sequence] = deque()
        self.live: list[Sequence] = []  # in order of admission
        self._prefixes: dict[Prompt, Prefix] = {}

    def add(self, request: Request) -> Sequence:
        room = self.budget.max_model_len - len(request.prompt.ids)
        request = replace(request, max_tokens=min(request.max_tokens, room))
        prefix = self._prefixes.setdefault(request.prompt, Prefix(request.prompt))
        prefix.seqs += 1
        self.waiting.append(Sequence(request, prefix))
        return self.waiting[-1]

    def admit(self) -> None:
        """First come, first served. One seq always runs, so that nothing waits for ever."""
        while self.waiting and (not self.live or self._fits([*self.live, self.waiting[0]])):
            self.live.append(self.waiting.popleft())

    def remove(self, seq: Sequence) -> None:
        (self.live if seq in self.live else self.waiting).remove(seq)
        seq.prefix.seqs -= 1
        if not seq.prefix.seqs:
            del self._prefixes[seq.prefix.prompt]

    def unfilled(self) -> list[Prefix]:
        prefixes = dict.fromkeys(seq.prefix for seq in self.live)
        return [prefix for prefix in prefixes if prefix.filled < prefix.length]

    def next_chunks(self) -> list[tuple[Prefix, int]]:
        """The next prefill pass: short prompts share one, and a long prompt takes several."""
        chunks, room = [], self.budget.prefill_tokens
        for prefix in self.unfilled():
            if count := min(room, prefix.length - prefix.filled):
                chunks.append((prefix, count))
                room -= count
        return chunks

    def _fits(self, seqs: list[Sequence]) -> bool:
        """Storage is rectangular, and a seq is counted at the length that it may reach."""
        prefixes = {seq.prefix for seq in seqs} | {p for p in self._prefixes.values() if p.filled}
        tokens = len(prefixes) * max(prefix.length for prefix in prefixes)
        tokens += len(seqs) * max(seq.request.max_tokens for seq in seqs)
        size = tokens * self.budget.token_bytes + len(seqs) * self.budget.seq_bytes
        return len(seqs) <= self.budget.max_seqs and size <= self.budget.kv_bytes
