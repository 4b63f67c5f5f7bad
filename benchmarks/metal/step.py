"""Puts the figures of one model together: a decode pass, and a whole step on each chip."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.metal import ours, peers
from benchmarks.metal.chips import CHIPS, M4_MAX, Op, Totals
from benchmarks.metal.sampling import OurPasses, PeerPasses, Phase
from benchmarks.metal.schedule import Schedule
from benchmarks.metal.tracer import Tracer, traced
from benchmarks.metal.workload import QWEN3_4B, QWEN3_4B_4BIT, Shape, Workload

# Tokens a second for one stream on an M4 Max, from mlx-lm's BENCHMARKS.md: 128 tokens after 2,048.
PUBLISHED = {QWEN3_4B: 52.47, QWEN3_4B_4BIT: 134.52}
_PUBLISHED_LENGTH = 2048 + 64
_HOST_TRIALS = 40


@dataclass(frozen=True)
class Decode:
    """One pass of all the step's sequences, at their median length."""

    pmetal: list[Op]
    quantised_kv: list[Op]
    mlx_lm: list[Op]
    host_s: float  # measured here
    mlx_lm_host_s: float

    @property
    def host_ratio(self) -> float:
        return self.host_s / self.mlx_lm_host_s


@dataclass(frozen=True)
class Step:
    """The parts of a step on one chip."""

    sampling: Phase
    partial_sampling: Phase
    update: Phase
    peer_sampling: Phase  # mlx-lm-lora's, a few rows at a time
    peer_update: Phase
    mlx_lm_sampling: Phase  # all rows at once

    def speedup(self, sampling: Phase) -> float:
        return (self.peer_sampling + self.peer_update).seconds / (sampling + self.update).seconds


def decode(shape: Shape, work: Workload) -> Decode:
    size = work.completions, work.median_tokens

    def count(tracer: Tracer) -> list[list[Op]]:
        policy = shape.policy()
        steps = [ours.decoding(policy, work, *size, bits).step for bits in (None, 8)]
        steps.append(peers.decoding(shape.mlx_lm_model(), shape, *size))
        return [tracer.record(step) for step in steps]

    def passes() -> list[Callable[[], object]]:
        return [our_pass(shape, work), peers.decoding(shape.mlx_lm_model(), shape, *size)]

    return Decode(*traced(count), *host_seconds(passes))


def our_pass(shape: Shape, work: Workload, lora: bool = True) -> Callable[[], object]:
    """Returns a function that runs a step of the engine, with all the step's sequences."""
    size = work.completions, work.median_tokens
    return ours.decoding(shape.policy(lora), work, *size, spare=_HOST_TRIALS).step


def host_seconds(set_up: Callable[[], list[Callable[[], object]]]) -> list[float]:
    """Measures the CPU time of each function that `set_up` returns, with nothing evaluated.

    They take turns, and the least time of each counts, so that a busy spell does not.
    """

    def clock(tracer: Tracer) -> list[float]:
        def seconds(function: Callable[[], object]) -> float:
            began = time.thread_time() - tracer.own_s
            function()
            return time.thread_time() - tracer.own_s - began

        functions = set_up()
        times = [list(map(seconds, functions)) for _ in range(_HOST_TRIALS)]
        return [min(column) for column in zip(*times, strict=True)]

    return traced(clock, for_timing=True)


def update(shape: Shape, work: Workload) -> tuple[list[Op], list[Op]]:
    """Returns the work of pmetal's gradient, and that of its optimiser."""
    return traced(lambda tracer: ours.update_ops(tracer, shape.policy(), work))


def steps(
    shape: Shape,
    work: Workload,
    host_ratio: float,
    update_ops: list[Op],
    schedules: tuple[Schedule, Schedule],
) -> dict[str, Step]:
    """Returns the step by chip. `schedules` are the on-policy one and that of partial rollouts."""

    def price(tracer: Tracer) -> dict[str, Step]:
        model = shape.mlx_lm_model()
        own = OurPasses(tracer, shape.policy(), shape, work, host_ratio * shape.mlx_lm_host_s)
        peer = PeerPasses(tracer, model, shape, work)
        gradient, optimiser = peers.update_ops(tracer, model, work)
        return {
            chip.name: Step(
                *(own.sampling(schedule, chip) for schedule in schedules),
                update=Phase.of(update_ops, chip),
                peer_sampling=peer.sampling(work.prompts, chip),
                peer_update=Phase.of(gradient + optimiser, chip),
                mlx_lm_sampling=peer.sampling(work.completions, chip),
            )
            for chip in CHIPS
        }

    return traced(price)


def single_stream_speed(shape: Shape) -> float:
    """The modelled tokens a second of the benchmark whose speeds mlx-lm publishes."""

    def trace(tracer: Tracer) -> list[Op]:
        model = shape.mlx_lm_model(lora=False)
        return peers.single_stream_ops(tracer, model, shape, _PUBLISHED_LENGTH)

    return 1 / Totals.of(traced(trace), M4_MAX, _PUBLISHED_LENGTH).seconds


def launches(ops: Iterable[Op]) -> int:
    return Totals.of(ops, M4_MAX).launches
