"""Proposes draft tokens with a small model."""

import itertools
import math

import mlx.core as mx

from pmetal.engine.finite import not_finite
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sampler import sample, to_host
from pmetal.engine.sequence import DecodeInput, Sequence
from pmetal.engine.speculative.speculation import DraftToken
from pmetal.records import shared_length


class ModelDrafter:
    """Samples from the draft model with the policy's own noise, so that the two often agree."""

    def __init__(self, runner: ModelRunner, vocab: int, chunk: int) -> None:
        """`vocab` is the tokenizer's size; either model's head may be padded beyond it."""
        self._runner, self._vocab, self._chunk = runner, vocab, chunk
        # For each sequence: how many of its tokens are in the KV cache, and the drafts after them.
        self._cached: dict[Sequence, tuple[int, list[int]]] = {}

    def propose(self, seqs: list[Sequence], most: list[int]) -> list[list[DraftToken]]:
        room = {seq: count for seq, count in zip(seqs, most, strict=True) if count}
        guesses: dict[Sequence, list[DraftToken]] = {seq: [] for seq in seqs}
        self._runner.expect(seqs)
        uncached = self._catch_up(list(room))
        while uncached:
            inputs = [
                DecodeInput(seq, len(seq.ids) + len(guesses[seq]) - len(ids), len(ids))
                for seq, ids in uncached.items()
            ]
            logits = self._decode(inputs, list(itertools.chain(*uncached.values())), is_draft=True)
            last = mx.array(list(itertools.accumulate(item.count for item in inputs))) - 1
            ends = [DecodeInput(item.seq, item.start + item.count - 1) for item in inputs]
            sampled = to_host(*sample(logits[last, : self._vocab], ends))
            for seq, (token, logprob) in zip(uncached, sampled, strict=True):
                if not math.isfinite(logprob):
                    raise not_finite(self._runner.network.model, "The --draft-model's logits")
                self._cached[seq] = len(seq.ids), [guess.token for guess in guesses[seq]]
                guesses[seq].append(DraftToken(token, int(math.exp(logprob) * 8)))
            unfinished = (seq for seq in uncached if len(guesses[seq]) < room[seq])
            uncached = {seq: self._next_ids(seq, guesses[seq]) for seq in unfinished}
        return list(guesses.values())

    def release(self, seq: Sequence) -> None:
        self._cached.pop(seq, None)
        self._runner.release(seq)

    def _next_ids(self, seq: Sequence, guesses: list[DraftToken]) -> list[int]:
        """A recurrent state rolls back only within one pass, so each pass repeats the draft."""
        ids = [seq.ids[-1], *(guess.token for guess in guesses)]
        return ids if self._runner.is_recurrent else ids[-1:]

    def _catch_up(self, seqs: list[Sequence]) -> dict[Sequence, list[int]]:
        """Brings the draft model's KV cache nearly up to date, and returns the ids it lacks."""
        for prefix in dict.fromkeys(seq.prefix for seq in seqs):
            while left := prefix.length - self._runner.begin(prefix):
                self._runner.prefill([(prefix, min(left, self._chunk))])
        read = {}
        for seq in seqs:
            cached, guessed = self._cached.get(seq, (0, []))
            read[seq] = cached + shared_length(guessed, seq.ids[cached:-1])
        # A recurrent layer keeps the inputs of each sequence's last pass, padded to the longest.
        sharing = len(seqs) if seqs and self._runner.is_recurrent else 1
        most = max(1, self._chunk // sharing)
        while behind := [seq for seq in seqs if len(seq.ids) - read[seq] > 2]:
            inputs: list[DecodeInput] = []
            ids: list[int] = []
            for seq in behind:
                if count := min(len(seq.ids) - read[seq] - 1, self._chunk - len(ids), most):
                    inputs.append(DecodeInput(seq, read[seq], count))
                    ids += seq.ids[read[seq] : read[seq] + count]
                    read[seq] += count
            self._decode(inputs, ids, is_draft=False)
        return {seq: seq.ids[read[seq] :] for seq in seqs}

    def _decode(self, inputs: list[DecodeInput], ids: list[int], is_draft: bool) -> mx.array:
        return self._runner.decode(inputs, mx.minimum(mx.array(ids), self._vocab - 1), is_draft)
