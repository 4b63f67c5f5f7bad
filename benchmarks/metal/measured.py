"""Times the real thing on this machine, with random weights, to print beside the model."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import BatchGenerator
from mlx_lm.sample_utils import make_sampler

from benchmarks.metal import ours
from benchmarks.metal.workload import Shape, Workload
from pmetal.engine.engine import Engine
from pmetal.engine.sequence import Request


@dataclass(frozen=True)
class Measured:
    """Seconds, named as the parts of a `Step` are."""

    sampling: float
    update: float
    peer_sampling: float
    mlx_lm_sampling: float


def measure(shape: Shape, work: Workload) -> Measured:
    """mlx-lm-lora's update is left out, because it needs more memory than most Macs have."""
    policy = shape.policy()
    engine = ours.new_engine(policy, work.completions)
    sampling = _second_run(functools.partial(_sample, engine, work))
    update = _second_run(ours.update(policy, work)[1])
    del policy, engine
    model = shape.mlx_lm_model()
    _generate(model, Workload(1, 2, 8, 4), 2)  # builds its kernels
    sizes = work.prompts, work.completions
    return Measured(
        sampling, update, *(_seconds(lambda n=n: _generate(model, work, n)) for n in sizes)
    )


def _sample(engine: Engine, work: Workload) -> None:
    seqs = [
        engine.submit(Request(work.prompt(n // work.group_size), n, work.max_tokens))
        for n in range(work.completions)
    ]
    lengths = dict(zip(seqs, work.lengths, strict=True))
    while engine.busy:
        for seq in engine.step():
            if len(seq.ids) >= lengths[seq]:
                engine.cancel(seq)


def _generate(model: nn.Module, work: Workload, batch_size: int) -> None:
    generator = BatchGenerator(
        model,
        sampler=make_sampler(temp=1.0),
        completion_batch_size=batch_size,
        prefill_batch_size=min(8, batch_size),
    )
    prompts = [list(work.prompt(n // work.group_size).ids) for n in range(work.completions)]
    generator.insert(prompts, work.lengths)
    while generator.next_generated():
        pass
    generator.close()


def _second_run(function: Callable[[], object]) -> float:
    """The first run checks the kernels, compiles them and traces what is compiled."""
    function()
    return _seconds(function)


def _seconds(function: Callable[[], object]) -> float:
    mx.synchronize()
    began = time.perf_counter()
    function()
    mx.synchronize()
    return time.perf_counter() - began
