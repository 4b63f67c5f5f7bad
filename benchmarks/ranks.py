"""Measures the bytes that ranks exchange in a step, and calculates from them the scaling to 8 Macs.

Two real ranks on loopback take the steps of a tiny run. They then exchange what a step of
Qwen3-0.6B has: gradients in its adapter's shapes, and groups of the default sizes.
"""

import collections
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import click
import mlx.core as mx
import numpy as np

from pmetal.distributed.world import World
from pmetal.records import Completion, Group, Problem, Prompt, Score, ScoredGroup, Turn
from pmetal.rollout.collector import encode
from pmetal.training.loop import Loop
from tests.distributed import on_ranks
from tests.training import runs

TINY_STEPS = 4
# Qwen3-0.6B: 28 blocks, and each linear layer's inputs and outputs.
BLOCKS, LORA_RANK = 28, 16
LAYERS = {
    **{"q": (1024, 2048), "k": (1024, 1024), "v": (1024, 1024), "o": (2048, 1024)},
    **{"gate": (1024, 3072), "up": (1024, 3072), "down": (3072, 1024)},
}
GROUPS, GENERATIONS, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 8, 128, 1024
NETWORKS = {"1 Gb/s Ethernet": 1e9 / 8, "10 Gb/s Ethernet or Thunderbolt": 1e10 / 8}


@click.command()
@click.option("--step-seconds", default=60.0, show_default=True, help="Assumed, on one Mac.")
@click.option("--as-rank", is_flag=True, hidden=True)
def main(step_seconds: float, as_rank: bool) -> None:
    if as_rank:
        return _measure()
    with tempfile.TemporaryDirectory() as scratch:
        command = ["-m", "benchmarks.ranks", "--as-rank"]
        out, errors = on_ranks.finish(on_ranks.launch(Path(scratch), 2, command))
    if not out:
        raise click.ClickException(errors)
    measured = json.loads(out)
    print("Measured: bytes a step, in the results of collectives\n")
    print("| Workload | Gradients | Groups, metrics and roll calls |\n|---|---|---|")
    for name, counts in measured.items():
        print(f"| {name} | {counts['all_sum']:,.0f} | {counts['all_gather']:,.0f} |")

    print(f"\nCalculated: speed-up where one Mac's step takes {step_seconds:g} s\n")
    print("| Network | Updates a step | 2 Macs | 4 Macs | 8 Macs |\n|---|---|---|---|---|")
    gradients, groups = (measured["Qwen3-0.6B's shapes"][n] for n in ("all_sum", "all_gather"))
    for network, bytes_per_s in NETWORKS.items():
        for updates in (1, 4):
            # Round a ring of n, a rank sends (n - 1) / n of a gather, and twice that of a sum.
            sent = {n: (n - 1) / n * (2 * updates * gradients + groups) for n in (2, 4, 8)}
            gains = [step_seconds / (step_seconds / n + x / bytes_per_s) for n, x in sent.items()]
            print(f"| {network} | {updates} | {' | '.join(f'{gain:.1f}' for gain in gains)} |")


def _measure() -> None:
    world, measured, per_step, loop = World(), {}, [], Loop.run

    def counted_loop(self: Loop, total_steps: int) -> None:
        with _counting() as counts:
            loop(self, total_steps)
        per_step.append({collective: n / total_steps for collective, n in counts.items()})

    for name, given in {"Tiny model": {}, "Tiny model, `--dapo`": {"dapo": True}}.items():
        with mock.patch.object(Loop, "run", counted_loop):
            runs.start(Path.cwd(), max_steps=TINY_STEPS, overwrite=True, **given)
        measured[name] = per_step.pop()

    gradients = {
        f"{block}.{layer}.{half}": mx.ones(shape)
        for block in range(BLOCKS)
        for layer, (inputs, outputs) in LAYERS.items()
        for half, shape in {"a": (inputs, LORA_RANK), "b": (LORA_RANK, outputs)}.items()
    }
    groups = [encode(_group(n)) for n in range(GROUPS) if world.owns(n)]
    with _counting() as measured["Qwen3-0.6B's shapes"]:
        world.gather(groups)
        total = world.sum(gradients)
    assert all(mx.all(tensor == world.size) for tensor in total.values())
    if world.rank == 0:
        print(json.dumps(measured))


@contextlib.contextmanager
def _counting() -> Iterator[collections.Counter[str]]:
    counts: collections.Counter[str] = collections.Counter()

    def counted(name: str, collective: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def call(*arguments: Any, **keywords: Any) -> mx.array:
            result = collective(*arguments, **keywords)
            counts[name] += result.nbytes
            return result

        return call

    patches = {n: counted(n, getattr(mx.distributed, n)) for n in ("all_sum", "all_gather")}
    with mock.patch.multiple(mx.distributed, **patches):
        yield counts


def _group(seed: int) -> ScoredGroup:
    """Random ids and log-probs, with four characters of text for each token."""
    random = np.random.default_rng(seed)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(random.integers(0, 151_936, count).tolist())

    def completion() -> Completion:
        logprobs = (-random.exponential(1, COMPLETION_TOKENS)).astype(np.float32).tolist()
        turn = Turn(prompt.ids, ids(COMPLETION_TOKENS), tuple(logprobs))
        return Completion((turn,), "word" * COMPLETION_TOKENS)

    prompt = Prompt(ids(PROMPT_TOKENS), "word" * PROMPT_TOKENS)
    group = Group(Problem(""), prompt, tuple(completion() for _ in range(GENERATIONS)))
    return ScoredGroup(group, (Score(1.0, {"accuracy": 1.0}),) * GENERATIONS)


if __name__ == "__main__":
    main()
