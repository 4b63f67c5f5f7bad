"""Drafts with a small model. It samples with the policy's own noise, so the two tend to agree."""

import itertools
import math
from collections.abc import Sequence

import mlx.core as mx

from pmetal.records import shared_length
from pmetal.rollout.decoder import Decoder
from pmetal.rollout.rows import Feed, Row
from pmetal.rollout.sampler import sample, to_host
from pmetal.rollout.speculation import Guess


class ModelDrafter:
    def __init__(self, decoder: Decoder, vocab: int, chunk: int) -> None:
        """`vocab` is the tokenizer's size; either model's head may be padded beyond it."""
        self._decoder, self._vocab, self._chunk = decoder, vocab, chunk
        self._read: dict[Row, tuple[int, list[int]]] = {}  # ids in the cache, and guesses after

    def guess(self, rows: Sequence[Row], most: Sequence[int]) -> list[list[Guess]]:
        room = {row: count for row, count in zip(rows, most, strict=True) if count}
        guesses: dict[Row, list[Guess]] = {row: [] for row in rows}
        unread = {row: self._catch_up(row) for row in room}
        while unread:
            feeds = [
                Feed(row, len(row.ids) + len(guesses[row]) - len(ids), len(ids))
                for row, ids in unread.items()
            ]
            logits = self._decode(feeds, list(itertools.chain(*unread.values())))
            last = mx.array(list(itertools.accumulate(feed.count for feed in feeds))) - 1
            ends = [Feed(feed.row, feed.start + feed.count - 1) for feed in feeds]
            sampled = to_host(*sample(logits[last, : self._vocab], ends))
            for row, (token, logprob) in zip(unread, sampled, strict=True):
                self._read[row] = len(row.ids), [guess.token for guess in guesses[row]]
                guesses[row].append(Guess(token, int(math.exp(logprob) * 8)))
            unread = {r: [guesses[r][-1].token] for r in unread if len(guesses[r]) < room[r]}
        return list(guesses.values())

    def release(self, row: Row) -> None:
        self._read.pop(row, None)
        self._decoder.release(row)

    def _catch_up(self, row: Row) -> list[int]:
        """The row's newest ids, which are not in the cache. A long backlog is read here."""
        while left := row.prefix.length - self._decoder.begin(row.prefix):
            self._decoder.prefill([(row.prefix, min(left, self._chunk))])
        read, guessed = self._read.get(row, (0, []))
        read += shared_length(guessed, row.ids[read:-1])
        while (backlog := len(row.ids) - read - 1) > 1:
            count = min(backlog, self._chunk)
            self._decode([Feed(row, read, count)], row.ids[read : read + count])
            mx.eval(self._decoder.arrays)  # and not the logits, which nothing needs
            read += count
        return row.ids[read:]

    def _decode(self, feeds: list[Feed], ids: list[int]) -> mx.array:
        return self._decoder.decode(feeds, mx.minimum(mx.array(ids), self._vocab - 1))
