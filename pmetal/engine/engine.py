"""The engine's loop: continuous batching, with optional speculative decoding.

Decoding runs one token ahead: the next forward pass is queued on the device before the last one's
tokens are read. So a finished sequence wastes one token.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from pmetal.engine.fallback import FallbackRunner
from pmetal.engine.finite import not_finite
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.sampler import sample, to_host
from pmetal.engine.scheduler import Budget, Scheduler
from pmetal.engine.sequence import DecodeInput, Finish, Request, Sequence
from pmetal.engine.speculative.speculation import Speculation
from pmetal.records import Metrics


@dataclass(frozen=True)
class _QueuedPass:
    """A forward pass whose sampled tokens have not yet been copied to the host."""

    inputs: list[DecodeInput]
    tokens: mx.array
    logprobs: mx.array


@dataclass
class Counts:
    """The engine's statistics since it was last restarted."""

    passes: int = 0
    positions: int = 0  # input tokens of all forward passes
    tokens: int = 0  # sampled tokens
    drafted: int = 0
    accepted: int = 0
    kv_bytes: int = 0
    seconds: float = 0.0


class Engine:
    """Samples completions for the requests that are submitted to it.

    Only the thread that created it may call it, because MLX's streams belong to one thread.
    """

    def __init__(
        self,
        runner: ModelRunner | FallbackRunner,
        stop_ids: Collection[int],
        budget: Budget,
        speculation: Speculation | None = None,
    ) -> None:
        self.runner, self.scheduler = runner, Scheduler(budget)
        self.counts = Counts()
        self.policy_version = 0  # how many training steps the weights have had
        self._stop_ids, self._speculation = stop_ids, speculation
        self._queued: _QueuedPass | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: Request) -> Sequence:
        """Queues a request, at any time. Calls to `step` add tokens to the returned sequence."""
        return self.scheduler.add(request, self.policy_version)

    def cancel(self, seq: Sequence) -> None:
        if seq.finish is None:
            self._finish(seq, "cancelled")

    def step(self) -> list[Sequence]:
        """Runs at most one forward pass, and returns the sequences that gained tokens."""
        assert not self.runner.network.model.training
        began = time.perf_counter()
        self.scheduler.admit()
        if not all(seq.ids for seq in self.scheduler.running):
            advanced = self._read_queued() + self._prefill()
        elif self._speculation and self._speculation.is_on(len(self.scheduler.running)):
            advanced = self._read_queued() or self._speculate(self._speculation)
        else:
            advanced = self._decode_ahead()
        if not self.scheduler.running:
            self._queued = None
        self.counts.seconds += time.perf_counter() - began
        return advanced

    def restart(self, policy_version: int = 0) -> None:
        """Resets the prefix cache and the statistics. Call it after the weights change.

        Unfinished sequences go on under the new weights, with the KV that they have.
        """
        self._read_queued()  # the old weights sampled these
        self.policy_version = policy_version
        self.runner.reset_prefix_cache()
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

    def _prefill(self) -> list[Sequence]:
        """Runs one prefill pass. After the last one, samples each new sequence's first token."""
        self.runner.expect(self.scheduler.running)
        for prefix in self.scheduler.needing_prefill():
            prefix.num_computed = self.runner.begin(prefix)
        if chunks := self.scheduler.next_chunks():
            self.runner.prefill(chunks)
            for prefix, count in chunks:
                prefix.num_computed += count
            self._count_pass(sum(count for _, count in chunks))
        if self.scheduler.needing_prefill():
            return []
        inputs = [DecodeInput(seq, -1) for seq in self.scheduler.running if not seq.ids]
        logits = mx.stack([self.runner.first_logits(item.seq.prefix) for item in inputs])
        return self._read(_QueuedPass(inputs, *sample(logits, inputs)))

    def _decode_ahead(self) -> list[Sequence]:
        """Queues the next pass, and reads the one before it while the device works."""
        began, traces = time.perf_counter(), self.runner.traces
        earlier, self._queued = self._queued, self._queue_next()
        advanced = self._read(earlier) if earlier else []
        if self._speculation and earlier and self._queued and self.runner.traces == traces:
            self._speculation.record_plain(len(earlier.inputs), time.perf_counter() - began)
        return advanced

    def _queue_next(self) -> _QueuedPass | None:
        """Queues a decode pass on each sequence's newest token, which may not be computed yet."""
        if self._queued is None:
            seqs = self.scheduler.running
            ids = mx.array([seq.ids[-1] for seq in seqs], mx.int32)
            return (
                self._queue([DecodeInput(seq, len(seq.ids) - 1) for seq in seqs], ids)
                if seqs
                else None
            )
        seqs = [item.seq for item in self._queued.inputs]
        continuing = [n for n, seq in enumerate(seqs) if seq.finish is None and seq.remaining > 1]
        if not continuing:
            return None
        ids = self._queued.tokens
        ids = ids if len(continuing) == len(seqs) else ids[mx.array(continuing)]
        return self._queue([DecodeInput(seqs[n], len(seqs[n].ids)) for n in continuing], ids)

    def _speculate(self, speculation: Speculation) -> list[Sequence]:
        """Runs one pass that verifies draft tokens, and accepts them up to the first mismatch.

        A draft token is accepted if it equals the token sampled at its position. The sampling noise
        depends only on the request and the position, so speculation does not change the output.
        """
        seqs = list(self.scheduler.running)
        if not seqs:
            return []
        began, traces = time.perf_counter(), self.runner.traces
        drafts = speculation.draft(seqs, not self.scheduler.waiting, self.runner.rows)
        inputs = [DecodeInput(seq, len(seq.ids) - 1, 1 + len(drafts[seq])) for seq in seqs]
        ids = mx.array([token for seq in seqs for token in (seq.ids[-1], *drafts[seq])], mx.int32)
        drafted = time.perf_counter()
        self._read(self._queue(inputs, ids), drafts)
        pass_s = time.perf_counter() - drafted if self.runner.traces == traces else None
        speculation.record_pass(drafted - began, pass_s)
        return seqs

    def _queue(self, inputs: list[DecodeInput], ids: mx.array) -> _QueuedPass:
        logits = self.runner.decode(inputs, ids)
        tokens, logprobs = sample(logits, inputs)
        mx.async_eval(tokens, logprobs)
        self._count_pass(len(logits))
        return _QueuedPass(inputs, tokens, logprobs)

    def _read_queued(self) -> list[Sequence]:
        earlier, self._queued = self._queued, None
        return self._read(earlier) if earlier else []

    def _read(
        self, done: _QueuedPass, drafts: dict[Sequence, list[int]] | None = None
    ) -> list[Sequence]:
        """Waits for a pass, appends its tokens, and returns the sequences that gained any."""
        sampled = iter(to_host(done.tokens, done.logprobs))
        advanced = [item.seq for item in done.inputs if item.seq.finish is None]
        for item in done.inputs:
            seq, draft = item.seq, drafts[item.seq] if drafts else []
            outcomes = [next(sampled) for _ in range(item.count)]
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
        seq.versions[self.policy_version] += 1
        self.counts.tokens += 1
        if token in self._stop_ids:
            self._finish(seq, "stop")
        elif not seq.remaining:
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
