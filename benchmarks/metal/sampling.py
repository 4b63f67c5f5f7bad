"""Prices a step's sampling, pass by pass, for pmetal and for mlx-lm's batch generator."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.nn as nn

from benchmarks.metal import ours, peers
from benchmarks.metal.chips import Chip, Op, Pipeline, Totals
from benchmarks.metal.schedule import Pass, Schedule
from benchmarks.metal.tracer import Tracer
from benchmarks.metal.workload import Shape, Workload
from pmetal.models.policy import Policy

_PEER_LENGTH = 600  # of mlx-lm's traced passes; what attention reads is priced for each pass


@dataclass(frozen=True)
class Phase:
    """The cost of a part of one step."""

    seconds: float = 0
    launches: float = 0
    bytes: float = 0
    flops: float = 0

    @classmethod
    def of(cls, ops: Iterable[Op], chip: Chip) -> "Phase":
        """Work that keeps the GPU busy, so that the host's time is hidden."""
        total = Totals.of(ops, chip)
        return cls(total.seconds, total.launches, total.bytes, total.flops)

    def __add__(self, other: "Phase") -> "Phase":
        return Phase(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __mul__(self, times: float) -> "Phase":
        return Phase(*(times * x for x in vars(self).values()))


class _TracedPass:
    def __init__(self, ops: list[Op], chip: Chip, host_s: float) -> None:
        self._pipeline, self._host_s = Pipeline(ops, chip), host_s
        self._total, self._kv_bytes = Totals.of(ops, chip), sum(op.kv_bytes for op in ops)

    def cost(self, kv_positions: int = 0, overlapped: bool = False) -> Phase:
        seconds = self._pipeline.seconds(self._host_s, kv_positions, overlapped)
        read = self._total.bytes + kv_positions * self._kv_bytes
        return Phase(seconds, self._total.launches, read, self._total.flops)


class OurPasses:
    """Traces each kind of pass of pmetal's engine once, and prices any pass from those."""

    def __init__(
        self, tracer: Tracer, policy: Policy, shape: Shape, work: Workload, host_s: float
    ) -> None:
        self._shape = shape

        @functools.cache
        def decode_ops(rows: int, capacity: int) -> list[Op]:
            return tracer.record(ours.decoding(policy, work, rows, capacity).step)

        prefill_ops = functools.cache(lambda n: ours.prefill_ops(tracer, policy, work, n))
        self._decode = functools.cache(lambda c, *key: _TracedPass(decode_ops(*key), c, host_s))
        # A prefill is not compiled, so it takes the host about as long as a pass of mlx-lm.
        eager_s = shape.mlx_lm_host_s
        self._prefill = functools.cache(lambda c, n: _TracedPass(prefill_ops(n), c, eager_s))

    def decode(self, one: Pass, chip: Chip) -> Phase:
        """A pass that verifies drafts has the matrix products of one with a row for each token."""
        capacity = max(64, 1 << (one.longest - 1).bit_length())
        grain = 1 if one.positions <= 32 else 16 if one.positions <= 128 else 64
        rows = -(-one.positions // grain) * grain
        return self._decode(chip, rows, capacity).cost(one.kv_positions, one.overlapped)

    def prefill(self, prompts: int, chip: Chip) -> Phase:
        return self._prefill(chip, prompts).cost()

    def sampling(self, schedule: Schedule, chip: Chip) -> Phase:
        total = Phase.of(schedule.kv_copies, chip) * self._shape.layers
        total = sum((self.prefill(prompts, chip) for prompts in schedule.prefills), total)
        total = sum((self.decode(one, chip) for one in schedule.passes), total)
        return total * (1 / schedule.steps)


class PeerPasses:
    """Prices mlx-lm's generator, which pads its batch on the left and refills a row that ends."""

    def __init__(self, tracer: Tracer, model: nn.Module, shape: Shape, work: Workload) -> None:
        self._shape, self._work = shape, work
        decode_ops = functools.cache(
            lambda rows: tracer.record(peers.decoding(model, shape, rows, _PEER_LENGTH))
        )
        self._prefill_ops = functools.cache(lambda n: peers.prefill_ops(tracer, model, work, n))
        self._decode = functools.cache(
            lambda chip, rows: _TracedPass(decode_ops(rows), chip, shape.mlx_lm_host_s)
        )

    def sampling(self, batch_size: int, chip: Chip) -> Phase:
        work, shape = self._work, self._shape
        total = Phase.of(self._prefill_ops(batch_size), chip) * (work.completions / batch_size)
        position_bytes = 4 * shape.layers * shape.kv_heads * shape.head_size
        waiting, running = collections.deque(work.lengths), []  # of each: sampled, and to sample
        while waiting or running:
            while waiting and len(running) < batch_size:
                running.append((0, waiting.popleft()))
            width = work.prompt_tokens + max(done for done, _ in running)
            total += self._decode(chip, len(running)).cost(len(running) * width, overlapped=True)
            going_on = [(done + 1, length) for done, length in running if done + 1 < length]
            if len(going_on) < len(running) or width % peers.CACHE_STEP == 0:  # the cache is copied
                copied = Op("copy", 2 * len(going_on) * width * position_bytes)
                total += Phase.of([copied], chip)
            running = going_on
        return total
