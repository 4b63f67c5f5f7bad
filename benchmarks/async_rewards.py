"""Steps a minute with and without --async-rewards, when scoring takes as long as the rest."""

import asyncio
import json
import statistics
import tempfile
import zlib
from pathlib import Path

import click

import pmetal

DATASET = Path(__file__).parents[1] / "datasets" / "addition.jsonl"


def step_seconds(model: str, steps: int, wait: float, **settings) -> float:
    """The mean over all steps but the first, which fills the buffer."""

    async def slow(completions, **_):  # like a call to a judge; a step's calls overlap
        await asyncio.sleep(wait)
        return [zlib.crc32(f"{n}{text}".encode()) / 2**32 for n, text in enumerate(completions)]

    with tempfile.TemporaryDirectory() as folder:
        pmetal.grpo(
            model=model,
            dataset=DATASET,
            output=folder,
            reward=[slow],
            max_steps=steps,
            prompts_per_step=2,
            num_generations=4,
            max_completion_length=12,
            **settings,
        )
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return statistics.fmean([x["time/step_s"] for x in lines if x["event"] == "step"][1:])


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--steps", default=6, show_default=True, type=click.IntRange(2))
def main(model: str, steps: int) -> None:
    rest = step_seconds(model, steps, 0)
    waiting = step_seconds(model, steps, rest)
    overlapped = step_seconds(model, steps, rest, async_rewards=True)
    print("| Run | Seconds a step | Steps a minute | Against waiting |\n|---|--:|--:|--:|")
    runs = {"No wait": rest, f"A wait of {rest:.1f} s": waiting, "--async-rewards": overlapped}
    for name, seconds in runs.items():
        print(f"| {name} | {seconds:.2f} | {60 / seconds:.1f} | {waiting / seconds:.2f}x |")


if __name__ == "__main__":
    main()
