"""The rollout engine on GSM8K questions: against mlx-lm, with speculation, and its KV bytes."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import click

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import mlx.core as mx
import mlx_lm
from mlx_lm.sample_utils import make_sampler

from benchmarks.trainers.job import SYSTEM_PROMPT
from pmetal.commands.engine import build_engine
from pmetal.config.commands import ServeSettings
from pmetal.config.sections import ModelSettings, PromptSettings
from pmetal.engine.engine import Counts, Engine
from pmetal.engine.scheduler import Budget
from pmetal.engine.sequence import Request, SamplingParams, Sequence
from pmetal.models.chat import Chat
from pmetal.models.hub import locate
from pmetal.models.loading import load_policy
from pmetal.ops import device
from pmetal.ops.noise import key_of
from pmetal.records import Problem, Prompt

LIMIT = 64
TURN = 8  # passes
# Prompts a batch, completions a prompt, and batches, each of other questions.
SHAPES = {"1x4": (1, 4, 4), "2x8": (2, 8, 1), "8x8": (8, 8, 1)}


@dataclass
class Bench:
    settings: ModelSettings
    questions: list[str]

    def __post_init__(self):
        self.folder = locate(self.settings.model)
        self.chat = Chat.load(self.folder, PromptSettings(system_prompt=SYSTEM_PROMPT))
        self.policy = load_policy(self.folder, self.settings)
        self.prompts = [self.chat.render(Problem(question)) for question in self.questions]
        roll_out(self.engine(), self.prompts[:1], 2, limit=3)  # compiles what is compiled

    def engine(self, **options) -> Engine:
        settings = ServeSettings(model=self.settings.model, dtype=self.settings.dtype, **options)
        return build_engine(self.policy, self.chat, settings, Budget())


def submit(engine, prompts, size, temperature=1.0, epoch=0, limit=LIMIT) -> list[Sequence]:
    engine.restart()
    return [
        engine.submit(
            Request(prompt, key_of(epoch, prompt.ids, n), limit, SamplingParams(temperature))
        )
        for prompt in prompts
        for n in range(size)
    ]


def roll_out(engine, prompts, size, limit=LIMIT) -> Counts:
    submit(engine, prompts, size, limit=limit)
    while engine.busy:
        engine.step()
    return engine.counts


def take_turns(*engines: Engine) -> None:
    """Runs each for a few passes at a time, so that a slow spell of the machine falls on all."""
    while busy := [engine for engine in engines if engine.busy]:
        for engine in busy:
            for _ in range(TURN):
                if engine.busy:
                    engine.step()
            began = time.perf_counter()
            mx.synchronize()  # the pass that it has queued ahead is its own cost
            engine.counts.seconds += time.perf_counter() - began


@click.group(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--data", envvar="PMETAL_PUBLIC_DATA", required=True, type=click.Path(path_type=Path))
@click.pass_context
def main(context, model, data):
    lines = (data / "gsm8k" / "train.jsonl").read_text().splitlines()[:8]
    context.obj = Bench(ModelSettings(model=model), [json.loads(x)["question"] for x in lines])
    print(f"{model} on {device.name()}, BLAS at {device.blas_gflops():.0f} GFLOP/s\n")


@main.command()
@click.option("--batch-size", multiple=True, default=(16, 32, 64), help="mlx-lm's; repeatable.")
@click.pass_obj
def batching(bench, batch_size):
    """8 prompts x 8 completions, against mlx-lm's batch_generate on the same model object."""
    counts = roll_out(bench.engine(), bench.prompts, 8)
    ours = counts.tokens / counts.seconds
    print("| Engine | Passes | Positions | Tokens | Seconds | Tokens/s | pmetal is |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    line = "| {} | {} | {:,} | {:,} | {:.1f} | {:.0f} | {:.2f}x |".format
    print(line("pmetal", counts.passes, counts.positions, counts.tokens, counts.seconds, ours, 1))

    model, calls = bench.policy.model, []
    tokenizer = mlx_lm.utils.load_tokenizer(bench.folder, eos_token_ids=bench.chat.stop_ids)
    prompts = [list(prompt.ids) for prompt in bench.prompts for _ in range(8)]
    plain = type(model)

    class Counted(plain):
        def __call__(self, inputs, *others, **options):
            calls.append(inputs.size)
            return super().__call__(inputs, *others, **options)

    model.__class__ = Counted
    for size in batch_size:
        calls.clear()
        began = time.perf_counter()
        response = mlx_lm.batch_generate(
            *(model, tokenizer, prompts),
            max_tokens=LIMIT,
            sampler=make_sampler(temp=1.0),
            completion_batch_size=size,
        )
        seconds, tokens = time.perf_counter() - began, response.stats.generation_tokens
        rate = tokens / seconds
        print(
            line(
                f"mlx-lm, batch {size}", len(calls), sum(calls), tokens, seconds, rate, ours / rate
            )
        )


@main.command()
@click.option("--shape", multiple=True, default=tuple(SHAPES), type=click.Choice(list(SHAPES)))
@click.option("--temperature", multiple=True, default=(0.6, 1.0))
@click.option("--draft-tokens", default=8, show_default=True)
@click.option("--draft-model")
@click.pass_obj
def speculation(bench, shape, temperature, draft_tokens, draft_model):
    """Two epochs, each batch decoded plainly and with drafts by turns, from the same noise."""
    print(
        "| Batch | Temperature | Epoch | Plain passes | Passes | Plain s | Seconds | Speed ", end=""
    )
    print("| Drafted | Acceptance | Same text |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, heat in ((name, heat) for name in shape for heat in temperature):
        prompts, size, batches = SHAPES[name]
        drafting = bench.engine(
            speculative=True, speculative_draft_tokens=draft_tokens, draft_model=draft_model
        )
        for epoch in (1, 2):
            plain, fast, same = [], [], []
            for first in range(0, prompts * batches, prompts):
                work = (bench.prompts[first : first + prompts], size, heat, epoch)
                engine = bench.engine()
                expected, written = submit(engine, *work), submit(drafting, *work)
                take_turns(engine, drafting)
                plain, fast = [*plain, engine.counts], [*fast, drafting.counts]
                same += [x.ids == y.ids for x, y in zip(expected, written, strict=True)]
            passes = [sum(counts.passes for counts in side) for side in (plain, fast)]
            seconds = [sum(counts.seconds for counts in side) for side in (plain, fast)]
            drafted = sum(counts.drafted for counts in fast)
            rate = sum(counts.accepted for counts in fast) / max(1, drafted)
            print(
                f"| {name} | {heat} | {epoch} | {passes[0]} | {passes[1]} | {seconds[0]:.1f} "
                f"| {seconds[1]:.1f} | {seconds[0] / seconds[1]:.2f}x | {drafted} | {rate:.2f} "
                f"| {sum(same)}/{len(same)} |",
                flush=True,
            )


@main.command()
@click.pass_obj
def kv(bench):
    """Peak `rollout/kv_bytes`. 16-bit KV is half of float32's, where the model runs in that."""

    def peak(prompt, size, limit, **options):
        engine = bench.engine(**options)
        return roll_out(engine, [prompt], size, limit).kv_bytes

    width = bench.policy.model.model.norm.weight.itemsize
    sixteen = peak(bench.prompts[0], 2, 4) * 2 / width
    print("| Case | Ratio |\n|---|--:|")
    for bits in (8, 4, 2):
        ratio = peak(bench.prompts[0], 2, 4, grpo_kv_bits=bits) / sixteen
        print(f"| {bits}-bit against 16-bit KV | {ratio:.3f} |")
    long = Prompt((bench.prompts[0].ids * 20)[:1000], "")
    ratio = peak(long, 16, LIMIT) / peak(long, 1, LIMIT)
    print(f"| 16 rows against one, with a 1,000-token prompt and {LIMIT} more | {ratio:.2f} |")


if __name__ == "__main__":
    main()
