"""Which passes the engine runs for a workload, and what it copies to size its KV cache.

The real engine and scheduler decide. They run a model of one narrow layer, with tokens from a
script, and the passes are then priced at full size.
"""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from unittest import mock

import mlx.core as mx
import numpy as np

from benchmarks.metal.chips import Op
from benchmarks.metal.graph import Known
from benchmarks.metal.ours import STOP, new_engine
from benchmarks.metal.tracer import Tracer
from benchmarks.metal.workload import Shape, Workload
from pmetal.engine import engine as engine_module
from pmetal.engine.engine import Engine
from pmetal.engine.sequence import DecodeInput, Prefix, Request, Sequence

_COPIES = {"Pad", "Gather", "Concatenate", "Full", "SliceUpdate", "copy"}
_LEAST_COPY_BYTES = 2**22  # nothing in the narrow model but its KV cache is so large


@dataclass(frozen=True)
class Pass:
    """One decode pass."""

    rows: int  # sequences
    positions: int  # tokens, with the drafted ones
    longest: int  # the length of the longest completion
    kv_positions: int  # read from memory: each completion once, and each prompt once
    overlapped: bool  # built while the pass before it ran

    @classmethod
    def of(cls, inputs: list[DecodeInput]) -> "Pass":
        ends = [item.start + item.count for item in inputs]
        prompts = sum(prefix.length for prefix in {item.seq.prefix for item in inputs})
        overlapped = all(item.start == len(item.seq.ids) for item in inputs)
        positions = sum(item.count for item in inputs)
        return cls(len(inputs), positions, max(ends), sum(ends) + prompts, overlapped)


@dataclass
class Schedule:
    """All that the engine ran to sample `steps` steps' worth of tokens."""

    steps: float = 1
    passes: list[Pass] = field(default_factory=list)
    prefills: list[int] = field(default_factory=list)  # the prompts of each
    kv_copies: list[Op] = field(default_factory=list)  # for one layer


def narrow(shape: Shape) -> Shape:
    """Returns a model that is quick to trace, whose one layer has the KV cache of `shape`'s."""
    return replace(shape, layers=1, hidden=8 * shape.heads, mlp=64, vocab=256, is_4bit=False)


def on_policy(tracer: Tracer, shape: Shape, work: Workload) -> Schedule:
    with _scripted(tracer, shape, work) as run:
        run.finish(run.submit(0, work.lengths))
        return run.schedule


def partial_rollouts(
    tracer: Tracer, shape: Shape, work: Workload, max_policy_age: int = 2, steps: int = 12
) -> Schedule:
    """The steady state, in which the problems of `max_policy_age` later steps wait for a slot.

    Each step has the workload's lengths in a new order. The first steps, which start from an empty
    batch, are left out.
    """
    random, warm_up = np.random.default_rng(0), max_policy_age + 1
    with _scripted(tracer, shape, work) as run:
        ahead = collections.deque(
            run.submit(n, work.shuffled(random)) for n in range(max_policy_age)
        )
        for step in range(warm_up + steps):
            if step == warm_up:
                run.schedule, earlier = Schedule(), run.tokens
            run.restart(step)
            ahead.append(run.submit(step + max_policy_age, work.shuffled(random)))
            run.finish(ahead.popleft())
        return replace(run.schedule, steps=(run.tokens - earlier) / sum(work.lengths))


class _Run:
    """An engine whose sequences stop at given lengths."""

    def __init__(self, tracer: Tracer, engine: Engine, work: Workload) -> None:
        self.schedule = Schedule()
        self._tracer, self._engine, self._work = tracer, engine, work
        self._lengths: dict[Sequence, int] = {}
        self._prefilled: set[Prefix] = set()

    def submit(self, step: int, lengths: list[int]) -> list[Sequence]:
        work, seqs = self._work, []
        for n, length in enumerate(lengths):
            prompt = work.prompt(step * work.prompts + n // work.group_size)
            seqs.append(self._engine.submit(Request(prompt, n, work.max_tokens)))
            self._lengths[seqs[-1]] = length
        return seqs

    def restart(self, policy_version: int) -> None:
        self._engine.restart(policy_version)

    def finish(self, seqs: list[Sequence]) -> None:
        while any(seq.finish is None for seq in seqs):
            before = self._kv_shapes()
            ops = self._tracer.record(
                self._engine.step, only_if=lambda x=before: self._kv_shapes() != x
            )
            copies = [op for op in ops if op.kind in _COPIES and op.bytes >= _LEAST_COPY_BYTES]
            self.schedule.kv_copies += copies

    @property
    def tokens(self) -> int:
        return sum(len(seq.ids) for seq in self._lengths)

    def sample(self, logits: mx.array, inputs: list[DecodeInput]) -> list[mx.array]:
        if inputs[0].start >= 0:
            self.schedule.passes.append(Pass.of(inputs))
        elif prefixes := {item.seq.prefix for item in inputs} - self._prefilled:
            self.schedule.prefills.append(len(prefixes))
            self._prefilled |= prefixes
        ends = [item.start + 2 >= self._lengths[item.seq] for item in inputs]
        return [Known([STOP if end else 0 for end in ends], mx.int32), Known([0.0] * len(ends))]

    def _kv_shapes(self) -> list[tuple[int, ...]]:
        return [x.shape for x in self._engine.runner.arrays]


@contextlib.contextmanager
def _scripted(tracer: Tracer, shape: Shape, work: Workload) -> Iterator[_Run]:
    run = _Run(tracer, new_engine(narrow(shape).policy(lora=False), work.completions), work)
    with mock.patch.object(engine_module, "sample", run.sample):
        yield run
