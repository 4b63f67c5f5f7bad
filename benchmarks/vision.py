"""Times a step with one image and 8 completions: `python -m benchmarks.vision [--model M]`.

The baseline is the same code with a separate copy of the image for each completion, so it encodes
and prefills for each, and reads the prompt for each in the update. It still decodes all rows
together and keeps its features for the update. Both sample with the same noise.
"""

import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import click

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import GrpoSettings
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import Request
from pmetal.models.vision.features import FeatureCache
from pmetal.objective.advantages import advantages
from pmetal.objective.batch import minibatches
from pmetal.ops import device, registry
from pmetal.records import Completion, Group, Problem
from pmetal.training.optimiser import Optimiser, OptimiserState
from pmetal.training.update import Updater

IMAGE = Path(__file__).parents[1] / "datasets" / "charts" / "00.png"
QUESTION = "Describe this chart in detail."
COMPLETIONS = 8


@dataclass(frozen=True)
class Step:
    seconds: float
    encodings: int
    positions: int  # in the update
    completions: list[list[int]]


def step(settings: GrpoSettings, files: ModelFiles, policy, copies: int) -> Step:
    """From an empty feature cache to new weights, which are then put back."""
    network, encoded = policy.network, []

    def encode(source):
        encoded.append(source)
        return files.processor.encode(policy.model, source)

    network.features = FeatureCache(encode)
    # A PNG's decoder ignores what follows its end; the caches do not.
    problems = [Problem(QUESTION, images=(IMAGE.read_bytes() + bytes(n),)) for n in range(copies)]
    size, limit = COMPLETIONS // copies, settings.max_completion_length
    shares = [slice(n * size, (n + 1) * size) for n in range(copies)]
    optimiser = Optimiser(OptimiserState.fresh(policy.weights), settings, 1)

    began = time.perf_counter()
    prompts = [files.chat.render(problem) for problem in problems]
    engine = Engine(ModelRunner(network, None), (), Budget())  # no stop token: all have one length
    rows = [engine.submit(Request(prompts[n // size], n, limit)) for n in range(COMPLETIONS)]
    while engine.busy:
        engine.step()
    completions = tuple(Completion((row.turn,), files.chat.decode(row.ids)) for row in rows)
    gains = advantages([zlib.crc32(c.text.encode()) / 2**32 for c in completions], True)
    groups = [Group(problems[n], prompts[n], completions[share]) for n, share in enumerate(shares)]
    batches = minibatches(groups, [gains[share] for share in shares], settings.objective, limit)
    with policy.with_weights(policy.weights):
        metrics = Updater(policy, optimiser, settings.objective, World()).step(batches, 1)
    seconds = time.perf_counter() - began
    return Step(seconds, len(encoded), metrics["update/positions"], [row.ids for row in rows])


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", show_default=True)
@click.option("--tokens", default=32, show_default=True, help="In each completion.")
def main(model: str, tokens: int) -> None:
    settings = GrpoSettings(model=model, vlm=True, dataset=str(IMAGE), max_completion_length=tokens)
    files = ModelFiles.find(settings)
    registry.check_kernels()
    policy = files.load()
    policy.add_lora(settings.lora_r, settings.lora_alpha, None, settings.seed)
    step(settings, files, policy, 1)  # compiles what both use
    ours, baseline = step(settings, files, policy, 1), step(settings, files, policy, COMPLETIONS)

    click.echo(f"{model}, {COMPLETIONS} completions of {tokens} tokens, on {device.name()}\n")
    click.echo("| Step | Seconds | Vision passes | Positions in the update |\n|---|---|---|---|")
    for name, one in (("Encode and prefill for each completion", baseline), ("pmetal", ours)):
        click.echo(f"| {name} | {one.seconds:.2f} | {one.encodings} | {one.positions} |")
    same = sum(a == b for a, b in zip(ours.completions, baseline.completions, strict=True))
    ratio = baseline.seconds / ours.seconds
    click.echo(f"\n{ratio:.1f} times as fast. {same} of {COMPLETIONS} completions are the same.")


if __name__ == "__main__":
    main()
