"""Takes tokens and gives tokens: continuous batching, with optional lossless speculation."""

import time
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from pmetal.records import Metrics
from pmetal.rollout.decoder import Decoder
from pmetal.rollout.plain import PlainDecoder
from pmetal.rollout.rows import Feed, Finish, Request, Row
from pmetal.rollout.sampler import sample, to_host
from pmetal.rollout.scheduler import Budget, Scheduler
from pmetal.rollout.speculation import Speculation


@dataclass(frozen=True)
class _Pass:
    """Queued on the device, and not yet read."""

    feeds: list[Feed]
    tokens: mx.array
    logprobs: mx.array


@dataclass
class Counts:
    passes: int = 0
    positions: int = 0  # that the model read
    tokens: int = 0  # that it wrote
    drafted: int = 0
    accepted: int = 0
    kv_bytes: int = 0
    seconds: float = 0.0


class Engine:
    """Only the thread that made it may call it: MLX's streams belong to one thread."""

    def __init__(
        self,
        decoder: Decoder | PlainDecoder,
        stop_ids: Collection[int],
        budget: Budget,
        speculation: Speculation | None = None,
    ) -> None:
        self.decoder, self.scheduler = decoder, Scheduler(budget)
        self.counts = Counts()
        self._stop_ids, self._speculation = stop_ids, speculation
        self._queued: _Pass | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.live or self.scheduler.waiting)

    def submit(self, request: Request) -> Row:
        """At any time. The row fills in as `step` is called."""
        return self.scheduler.add(request)

    def cancel(self, row: Row) -> None:
        if row.finish is None:
            self._finish(row, "cancelled")

    def step(self) -> list[Row]:
        """Runs at most one forward pass, and returns the rows that have gained tokens."""
        assert not self.decoder.network.model.training
        began = time.perf_counter()
        self.scheduler.admit()
        if not all(row.ids for row in self.scheduler.live):
            advanced = self._drain() + self._start_rows()
        elif self._speculation and self._speculation.is_on():
            advanced = self._drain() or self._speculate(self._speculation)
        else:
            earlier, self._queued = self._queued, self._queue_next()
            advanced = self._read(earlier) if earlier else []  # while the device is at work
        if not self.scheduler.live:
            self._queued = None
        self.counts.seconds += time.perf_counter() - began
        return advanced

    def restart(self) -> None:
        """For when the weights have changed: drops the KV of past turns, and counts afresh."""
        self.decoder.forget()
        self.counts = Counts()

    def metrics(self) -> Metrics:
        counts = self.counts
        return {
            "rollout/tokens_per_s": counts.tokens / counts.seconds if counts.seconds else None,
            "rollout/forward_passes": counts.passes,
            "rollout/kv_bytes": counts.kv_bytes,
            "speculative/acceptance_rate": (
                counts.accepted / counts.drafted if counts.drafted else None
            ),
        }

    def _start_rows(self) -> list[Row]:
        """One prefill pass. Once no prompt is left unread, the new rows get their first token."""
        for prefix in self.scheduler.unfilled():
            prefix.filled = self.decoder.begin(prefix)
        if chunks := self.scheduler.next_chunks():
            self.decoder.prefill(chunks)
            for prefix, count in chunks:
                prefix.filled += count
            self._count_pass(sum(count for _, count in chunks))
        if self.scheduler.unfilled():
            return []
        feeds = [Feed(row, -1) for row in self.scheduler.live if not row.ids]
        logits = mx.stack([self.decoder.first_logits(feed.row.prefix) for feed in feeds])
        return self._read(_Pass(feeds, *sample(logits, feeds)))

    def _queue_next(self) -> _Pass | None:
        """Feeds each row its newest token, which may itself be still on the device."""
        if self._queued is None:
            rows = self.scheduler.live
            ids = mx.array([row.ids[-1] for row in rows], mx.int32)
            return self._queue([Feed(row, len(row.ids) - 1) for row in rows], ids) if rows else None
        rows = [feed.row for feed in self._queued.feeds]
        going_on = [n for n, row in enumerate(rows) if row.finish is None and row.room > 1]
        if not going_on:
            return None
        ids = self._queued.tokens
        ids = ids if len(going_on) == len(rows) else ids[mx.array(going_on)]
        return self._queue([Feed(rows[n], len(rows[n].ids)) for n in going_on], ids)

    def _speculate(self, speculation: Speculation) -> list[Row]:
        """Samples after every drafted token, and keeps going while the draft is what was sampled.

        The noise is keyed by position, so the result is that of plain decoding.
        """
        rows = list(self.scheduler.live)
        if not rows:
            return []
        began = time.perf_counter()
        drafts = speculation.draft(rows, queue_is_empty=not self.scheduler.waiting)
        feeds = [Feed(row, len(row.ids) - 1, 1 + len(drafts[row])) for row in rows]
        ids = mx.array([token for row in rows for token in (row.ids[-1], *drafts[row])], mx.int32)
        drafted = time.perf_counter()
        logits = self.decoder.decode(feeds, ids)
        built = time.perf_counter()
        self._read(self._launch(feeds, logits), drafts)
        speculation.settle(idle_s=built - began, pass_s=time.perf_counter() - drafted)
        return rows

    def _queue(self, feeds: list[Feed], ids: mx.array) -> _Pass:
        return self._launch(feeds, self.decoder.decode(feeds, ids))

    def _launch(self, feeds: list[Feed], logits: mx.array) -> _Pass:
        tokens, logprobs = sample(logits, feeds)
        mx.async_eval(tokens, logprobs, self.decoder.arrays)
        self._count_pass(len(logits))
        return _Pass(feeds, tokens, logprobs)

    def _drain(self) -> list[Row]:
        earlier, self._queued = self._queued, None
        return self._read(earlier) if earlier else []

    def _read(self, done: _Pass, drafts: dict[Row, list[int]] | None = None) -> list[Row]:
        sampled = iter(to_host(done.tokens, done.logprobs))
        advanced = [feed.row for feed in done.feeds if feed.row.finish is None]
        for feed in done.feeds:
            row, draft = feed.row, drafts[feed.row] if drafts else []
            outcomes = [next(sampled) for _ in range(feed.count)]
            self.counts.drafted += len(draft)
            for (token, logprob), guess in zip(outcomes, [*draft, None], strict=True):
                if row.finish is None:
                    self._append(row, token, logprob)
                if row.finish or token != guess:
                    break
                self.counts.accepted += 1
        return advanced

    def _append(self, row: Row, token: int, logprob: float) -> None:
        row.ids.append(token)
        row.logprobs.append(logprob)
        self.counts.tokens += 1
        if token in self._stop_ids:
            self._finish(row, "stop")
        elif not row.room:
            self._finish(row, "length")

    def _finish(self, row: Row, reason: Finish) -> None:
        row.finish = reason
        self.scheduler.remove(row)
        self.decoder.release(row)
        if self._speculation:
            self._speculation.drafter.release(row)

    def _count_pass(self, positions: int) -> None:
        self.counts.passes += 1
        self.counts.positions += positions
        self.counts.kv_bytes = max(self.counts.kv_bytes, self.decoder.nbytes)
