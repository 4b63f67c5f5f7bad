"""Sets up pmetal's own engine and updater, for a tracer to record or for a clock to time."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np

from benchmarks.metal.chips import Op
from benchmarks.metal.tracer import Tracer
from benchmarks.metal.workload import Workload
from pmetal.commands.engine import build_engine
from pmetal.config.commands import ServeSettings
from pmetal.config.sections import WeightSettings
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import Request
from pmetal.models.policy import Policy
from pmetal.objective.batch import minibatches
from pmetal.objective.presets import Algorithm
from pmetal.records import Completion, Draw, Group, Problem, Turn
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.update import Updater

STOP = -1  # no model samples it, so only a script or the token limit ends a sequence


def new_engine(policy: Policy, max_seqs: int, kv_bits: int | None = None) -> Engine:
    settings = ServeSettings(model="meter", grpo_kv_bits=kv_bits)
    return build_engine(policy, SimpleNamespace(stop_ids=(STOP,)), settings, Budget(max_seqs))


def decoding(
    policy: Policy,
    work: Workload,
    rows: int,
    length: int,
    kv_bits: int | None = None,
    spare: int = 1,
) -> Engine:
    """Returns an engine whose next step decodes `rows` sequences, the longest of nearly `length`.

    They are what is left of a whole step, whose KV cache they keep. They go on for `spare` steps.
    """
    count, limit = max(rows, work.completions), max(work.max_tokens, length + spare)
    engine = new_engine(policy, count, kv_bits)
    seqs = [engine.submit(Request(work.prompt(0), n, limit)) for n in range(count)]
    while not all(seq.ids for seq in seqs):
        engine.step()
    for seq in seqs[rows:]:
        engine.cancel(seq)
    for n, seq in enumerate(seqs[:rows]):
        seq.ids += [0] * ((min(length, work.median_tokens) if n else length) - 4)
    engine.step()  # this pass takes their pages
    return engine


def prefill_ops(tracer: Tracer, policy: Policy, work: Workload, prompts: int) -> list[Op]:
    """The passes from submitting some prompts to their groups' first tokens."""
    engine = new_engine(policy, prompts * work.group_size)
    seqs = [
        engine.submit(Request(work.prompt(n // work.group_size), n, work.max_tokens))
        for n in range(prompts * work.group_size)
    ]
    ops = []
    while not all(seq.ids for seq in seqs):
        ops += tracer.record(engine.step)
    return ops


def new_optimiser(policy: Policy) -> Optimiser:
    return Optimiser(OptimiserState.fresh(policy.weights), WeightSettings(), total_steps=100)


def update(policy: Policy, work: Workload) -> tuple[Optimiser, Callable[[], object]]:
    """Returns an optimiser, and a function that makes one step's update with it at beta 0."""
    random, groups = np.random.default_rng(0), []
    for number in range(work.prompts):
        prompt = work.prompt(number)
        lengths = work.lengths[number * work.group_size :][: work.group_size]
        ids = [tuple(random.integers(2, 256, length).tolist()) for length in lengths]
        completions = [Completion((Turn(prompt.ids, x, (0.0,) * len(x)),), "") for x in ids]
        groups.append(Group(Problem(""), prompt, tuple(completions), Draw(number, number)))
    advantages = [[(-1.0) ** n for n in range(work.group_size)]] * work.prompts
    batches = minibatches(groups, advantages, Algorithm(beta=0), work.max_tokens)
    optimiser = new_optimiser(policy)
    updater = Updater(
        policy, optimiser, Algorithm(beta=0), World(), micro_batch_tokens=work.micro_batch_tokens
    )
    return optimiser, functools.partial(updater.step, batches, 1)


def update_ops(tracer: Tracer, policy: Policy, work: Workload) -> tuple[list[Op], list[Op]]:
    """Returns the work of a steady step's gradient, and that of the optimiser."""
    optimiser, step = update(policy, work)
    apply, applied = optimiser.apply, []

    optimiser.apply = lambda *args: applied.append(args)
    tracer.evaluate(optimiser.state.weights)
    gradient = tracer.record(lambda: (step(), applied), training=True)
    apply(*applied[0])  # the first update also makes Adam's moments

    def steady() -> object:
        apply(*applied[0])
        policy.set_weights(optimiser.state.weights)
        return policy.weights

    return gradient, tracer.record(steady)
