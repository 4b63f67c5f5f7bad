"""Drafts with a small model. It samples with the policy's own noise, so the two tend to agree."""

import itertools
import math

import mlx.core as mx

from pmetal.engine.finite import not_finite
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sampler import sample, to_host
from pmetal.engine.sequence import Feed, Sequence
from pmetal.engine.speculative.speculation import Guess
from pmetal.records import shared_length


class ModelDrafter:
    def __init__(self, runner: ModelRunner, vocab: int, chunk: int) -> None:
        """`vocab` is the tokenizer's size; either model's head may be padded beyond it."""
        self._runner, self._vocab, self._chunk = runner, vocab, chunk
        self._read: dict[
            Sequence, tuple[int, list[int]]
        ] = {}  # ids in the cache, and guesses after

    def guess(self, seqs: list[Sequence], most: list[int]) -> list[list[Guess]]:
        room = {seq: count for seq, count in zip(seqs, most, strict=True) if count}
        guesses: dict[Sequence, list[Guess]] = {seq: [] for seq in seqs}
        unread = {seq: self._catch_up(seq) for seq in room}
        while unread:
            feeds = [
                Feed(seq, len(seq.ids) + len(guesses[seq]) - len(ids), len(ids))
                for seq, ids in unread.items()
            ]
            logits = self._decode(feeds, list(itertools.chain(*unread.values())))
            last = mx.array(list(itertools.accumulate(feed.count for feed in feeds))) - 1
            ends = [Feed(feed.seq, feed.start + feed.count - 1) for feed in feeds]
            sampled = to_host(*sample(logits[last, : self._vocab], ends))
            for seq, (token, logprob) in zip(unread, sampled, strict=True):
                if not math.isfinite(logprob):
                    raise not_finite(self._runner.network.model, "The --draft-model's logits")
                self._read[seq] = len(seq.ids), [guess.token for guess in guesses[seq]]
                guesses[seq].append(Guess(token, int(math.exp(logprob) * 8)))
            unread = {r: [guesses[r][-1].token] for r in unread if len(guesses[r]) < room[r]}
        return list(guesses.values())

    def release(self, seq: Sequence) -> None:
        self._read.pop(seq, None)
        self._runner.release(seq)

    def _catch_up(self, seq: Sequence) -> list[int]:
        """The seq's newest ids, which are not in the cache. A long backlog is read here."""
        while left := seq.prefix.length - self._runner.begin(seq.prefix):
            self._runner.prefill([(seq.prefix, min(left, self._chunk))])
        read, guessed = self._read.get(seq, (0, []))
        read += shared_length(guessed, seq.ids[read:-1])
        while (backlog := len(seq.ids) - read - 1) > 1:
            count = min(backlog, self._chunk)
            self._decode([Feed(seq, read, count)], seq.ids[read : read + count])
            mx.eval(self._runner.arrays)  # and not the logits, which nothing needs
            read += count
        return seq.ids[read:]

    def _decode(self, feeds: list[Feed], ids: list[int]) -> mx.array:
        return self._runner.decode(feeds, mx.minimum(mx.array(ids), self._vocab - 1))
