"""Takes tokens and gives tokens: continuous batching, with optional lossless speculation."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from pmetal.engine.finite import not_finite
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sampler import sample, to_host
from pmetal.engine.scheduler import Budget, Scheduler
from pmetal.engine.sequence import Feed, Finish, Request, Sequence
from pmetal.engine.speculative.speculation import Speculation
from pmetal.engine.unbatched import UnbatchedRunner
from pmetal.records import Metrics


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
        runner: ModelRunner | UnbatchedRunner,
        stop_ids: Collection[int],
        budget: Budget,
        speculation: Speculation | None = None,
    ) -> None:
        self.runner, self.scheduler = runner, Scheduler(budget)
        self.counts = Counts()
        self._stop_ids, self._speculation = stop_ids, speculation
        self._queued: _Pass | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.live or self.scheduler.waiting)

    def submit(self, request: Request) -> Sequence:
        """At any time. The seq fills in as `step` is called."""
        return self.scheduler.add(request)

    def cancel(self, seq: Sequence) -> None:
        if seq.finish is None:
            self._finish(seq, "cancelled")

    def step(self) -> list[Sequence]:
        """Runs at most one forward pass, and returns the seqs that have gained tokens."""
        assert not self.runner.network.model.training
        began = time.perf_counter()
        self.scheduler.admit()
        if not all(seq.ids for seq in self.scheduler.live):
            advanced = self._drain() + self._start_seqs()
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
        self.runner.forget()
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

    def _start_seqs(self) -> list[Sequence]:
        """One prefill pass. Once no prompt is left unread, the new seqs get their first token."""
        for prefix in self.scheduler.unfilled():
            prefix.filled = self.runner.begin(prefix)
        if chunks := self.scheduler.next_chunks():
            self.runner.prefill(chunks)
            for prefix, count in chunks:
                prefix.filled += count
            self._count_pass(sum(count for _, count in chunks))
        if self.scheduler.unfilled():
            return []
        feeds = [Feed(seq, -1) for seq in self.scheduler.live if not seq.ids]
        logits = mx.stack([self.runner.first_logits(feed.seq.prefix) for feed in feeds])
        return self._read(_Pass(feeds, *sample(logits, feeds)))

    def _queue_next(self) -> _Pass | None:
        """Feeds each seq its newest token, which may itself be still on the device."""
        if self._queued is None:
            seqs = self.scheduler.live
            ids = mx.array([seq.ids[-1] for seq in seqs], mx.int32)
            return self._queue([Feed(seq, len(seq.ids) - 1) for seq in seqs], ids) if seqs else None
        seqs = [feed.seq for feed in self._queued.feeds]
        going_on = [n for n, seq in enumerate(seqs) if seq.finish is None and seq.room > 1]
        if not going_on:
            return None
        ids = self._queued.tokens
        ids = ids if len(going_on) == len(seqs) else ids[mx.array(going_on)]
        return self._queue([Feed(seqs[n], len(seqs[n].ids)) for n in going_on], ids)

    def _speculate(self, speculation: Speculation) -> list[Sequence]:
        """Samples after every drafted token, and keeps going while the draft is what was sampled.

        The noise is keyed by position, so the result is that of plain decoding.
        """
        seqs = list(self.scheduler.live)
        if not seqs:
            return []
        began = time.perf_counter()
        drafts = speculation.draft(seqs, queue_is_empty=not self.scheduler.waiting)
        feeds = [Feed(seq, len(seq.ids) - 1, 1 + len(drafts[seq])) for seq in seqs]
        ids = mx.array([token for seq in seqs for token in (seq.ids[-1], *drafts[seq])], mx.int32)
        drafted = time.perf_counter()
        logits = self.runner.decode(feeds, ids)
        built = time.perf_counter()
        self._read(self._launch(feeds, logits), drafts)
        speculation.settle(idle_s=built - began, pass_s=time.perf_counter() - drafted)
        return seqs

    def _queue(self, feeds: list[Feed], ids: mx.array) -> _Pass:
        return self._launch(feeds, self.runner.decode(feeds, ids))

    def _launch(self, feeds: list[Feed], logits: mx.array) -> _Pass:
        tokens, logprobs = sample(logits, feeds)
        mx.async_eval(tokens, logprobs, self.runner.arrays)
        self._count_pass(len(logits))
        return _Pass(feeds, tokens, logprobs)

    def _drain(self) -> list[Sequence]:
        earlier, self._queued = self._queued, None
        return self._read(earlier) if earlier else []

    def _read(self, done: _Pass, drafts: dict[Sequence, list[int]] | None = None) -> list[Sequence]:
        sampled = iter(to_host(done.tokens, done.logprobs))
        advanced = [feed.seq for feed in done.feeds if feed.seq.finish is None]
        for feed in done.feeds:
            seq, draft = feed.seq, drafts[feed.seq] if drafts else []
            outcomes = [next(sampled) for _ in range(feed.count)]
            self.counts.drafted += len(draft)
            for (token, logprob), guess in zip(outcomes, [*draft, None], strict=True):
                if seq.finish is None:
                    self._append(seq, token, logprob)
                if seq.finish or token != guess:
                    break
                self.counts.accepted += 1
        return advanced

    def _append(self, seq: Sequence, token: int, logprob: float) -> None:
        # One NaN or +inf logit spoils the softmax's normaliser, and so any token's log-prob.
        if not math.isfinite(logprob):
            raise not_finite(self.runner.network.model, "The model's logits")
        seq.ids.append(token)
        seq.logprobs.append(logprob)
        self.counts.tokens += 1
        if token in self._stop_ids:
            self._finish(seq, "stop")
        elif not seq.room:
            self._finish(seq, "length")

    def _finish(self, seq: Sequence, reason: Finish) -> None:
        seq.finish = reason
        self.scheduler.remove(seq)
        self.runner.release(seq)
        if self._speculation:
            self._speculation.drafter.release(seq)

    def _count_pass(self, positions: int) -> None:
        self.counts.passes += 1
        self.counts.positions += positions
        self.counts.kv_bytes = max(self.counts.kv_bytes, self.runner.nbytes)
