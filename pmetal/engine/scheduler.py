"""Decides which sequences run, and which prompt tokens are prefilled next. It holds no tensors."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pmetal.engine.sequence import Prefix, Request, Sequence
from pmetal.engine.sliding_window import completion_positions, prompt_positions
from pmetal.records import Prompt


@dataclass(frozen=True)
class Budget:
    """The limits within which the scheduler admits sequences."""

    max_seqs: int = 128
    kv_bytes: float = float("inf")
    # KV bytes for one token, by the layers' sliding window; None for those that have none.
    token_bytes: Mapping[int | None, float] = field(default_factory=dict)
    seq_bytes: float = 0  # a sequence's fixed cost: its logits and recurrent state
    prefill_tokens: int = 512  # per pass; a much longer pass could trip macOS's GPU watchdog
    prefix_cache_bytes: float = 2**28  # the prefix cache's limit
    max_model_len: int = 2**62  # the model's context: the most tokens of a prompt and a completion


def kv_bytes(
    token_bytes: Mapping[int | None, float], prompts: tuple[int, int], completions: tuple[int, int]
) -> float:
    """The KV cache's size. `prompts` and `completions` are each a number and a length."""
    return sum(
        each * prompts[0] * prompt_positions(prompts[1], window)
        + each * completions[0] * completion_positions(completions[1], window)
        for window, each in token_bytes.items()
    )


class Scheduler:
    """Moves sequences from `waiting` to `running` while they fit the budget. It never preempts."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of admission
        self._prefixes: dict[tuple[Prompt, int], Prefix] = {}

    def add(self, request: Request, policy_version: int = 0) -> Sequence:
        """Requests share a prompt's KV only if they are made under the same weights."""
        room = self.budget.max_model_len - len(request.prompt.ids)
        request = replace(request, max_tokens=min(request.max_tokens, room))
        key = request.prompt, policy_version
        prefix = self._prefixes.setdefault(key, Prefix(*key))
        prefix.seqs += 1
        self.waiting.append(Sequence(request, prefix))
        return self.waiting[-1]

    def admit(self) -> None:
        """Admits sequences in order of arrival. One always runs, even if it exceeds the budget."""
        while self.waiting and (not self.running or self._fits([*self.running, self.waiting[0]])):
            self.running.append(self.waiting.popleft())

    def remove(self, seq: Sequence) -> None:
        (self.running if seq in self.running else self.waiting).remove(seq)
        seq.prefix.seqs -= 1
        if not seq.prefix.seqs:
            del self._prefixes[seq.prefix.prompt, seq.prefix.policy_version]

    def needing_prefill(self) -> list[Prefix]:
        prefixes = dict.fromkeys(seq.prefix for seq in self.running)
        return [prefix for prefix in prefixes if prefix.num_computed < prefix.length]

    def next_chunks(self) -> list[tuple[Prefix, int]]:
        """Returns the next prefill pass's chunks. Short prompts share a pass; long ones split."""
        chunks, room = [], self.budget.prefill_tokens
        for prefix in self.needing_prefill():
            if count := min(room, prefix.length - prefix.num_computed):
                chunks.append((prefix, count))
                room -= count
        return chunks

    def _fits(self, seqs: list[Sequence]) -> bool:
        """Counts every KV slot at the size of the longest, and completions at their limit."""
        prefixes = {seq.prefix for seq in seqs} | {
            p for p in self._prefixes.values() if p.num_computed
        }
        prompts = len(prefixes), max(prefix.length for prefix in prefixes)
        completions = len(seqs), max(seq.request.max_tokens for seq in seqs)
        size = kv_bytes(self.budget.token_bytes, prompts, completions)
        size += len(seqs) * self.budget.seq_bytes
        return len(seqs) <= self.budget.max_seqs and size <= self.budget.kv_bytes
