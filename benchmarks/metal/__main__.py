"""Launches, bytes, FLOPs, host time and modelled seconds of a step on an M4 Max and an M4."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import click

from benchmarks.metal import completions, families, report, schedule, speculation, step
from benchmarks.metal.chips import M4, M4_MAX
from benchmarks.metal.measured import measure
from benchmarks.metal.tracer import traced
from benchmarks.metal.workload import MAC, QWEN3_06B, QWEN3_4B_4BIT, SMOLLM2_135M, SMOLLM2_360M
from pmetal.ops import device
from pmetal.ops.device import on_gpu

SHAPES = {"0.6B": QWEN3_06B, "4B-4bit": QWEN3_4B_4BIT}
TOLERANCE = 0.15  # of a modelled speed, against the published one
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_MODEL = click.option("--model", default="0.6B", type=click.Choice(list(SHAPES)), show_default=True)


@click.group(help=__doc__, invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
@click.option("--quick", is_flag=True, help="Only the 0.6B model, and no timing on a Mac.")
@click.pass_context
def main(context: click.Context, as_json: bool, quick: bool) -> None:
    if context.invoked_subcommand:
        return
    show = (lambda text: None) if as_json else click.echo
    speeds = {shape: step.single_stream_speed(shape) for shape in step.PUBLISHED}
    show(report.calibration(speeds, step.PUBLISHED))
    if any(abs(speed / step.PUBLISHED[shape] - 1) > TOLERANCE for shape, speed in speeds.items()):
        raise click.ClickException(
            f"The model is over {TOLERANCE:.0%} from mlx-lm's published speeds, so its seconds "
            "would mean little. Check benchmarks/metal/rules.py against this version of MLX."
        )

    first, *others = list(SHAPES.values())[: 1 if quick else None]
    # The models have the same KV heads, and so the same schedules.
    kinds = schedule.on_policy, schedule.partial_rollouts
    schedules = traced(lambda tracer: tuple(kind(tracer, first, MAC) for kind in kinds))
    models = {}
    for shape in (first, *others):
        decode = step.decode(shape, MAC)
        show(report.decode(shape, MAC, decode))
        gradient, optimiser = step.update(shape, MAC)
        steps = step.steps(shape, MAC, decode.host_ratio, gradient + optimiser, schedules)
        measured = measure(shape, MAC) if on_gpu() and shape == first and not quick else None
        show(report.step(shape, steps, measured))
        show(f"The optimiser takes {step.launches(optimiser):,} of the update's launches.\n")
        best, base = steps[M4_MAX.name], steps[M4.name]
        models[shape.name] = {
            "step_speedup_partial": best.speedup(best.partial_sampling),
            "step_speedup_partial_m4": base.speedup(base.partial_sampling),
            "step_speedup": best.speedup(best.sampling),
            "decode_launches": step.launches(decode.pmetal),
            "decode_host_ratio": decode.host_ratio,
            "optimiser_launches": step.launches(optimiser),
            "modelled": {chip: asdict(parts) for chip, parts in steps.items()},
            "measured": measured and {"device": device.name(), **asdict(measured)},
        }
    passes = [len(one.passes) / one.steps for one in schedules]
    show("Decode passes a step: {:,.0f}, or {:,.0f} with `--partial-rollouts`.".format(*passes))
    if as_json:
        headline = {key: x for key, x in models[first.name].items() if isinstance(x, int | float)}
        ratios = {shape.name: speed / step.PUBLISHED[shape] for shape, speed in speeds.items()}
        click.echo(json.dumps({**headline, "modelled_over_published": ratios, "models": models}))


@main.command()
@_MODEL
def decode(model: str) -> None:
    """One decode pass, by kind of operation."""
    figures = step.decode(SHAPES[model], MAC)
    positions = MAC.completions * MAC.median_tokens + MAC.prompts * MAC.prompt_tokens
    click.echo(report.decode(SHAPES[model], MAC, figures))
    click.echo(report.by_kind("pmetal", figures.pmetal, positions))
    click.echo(report.by_kind("pmetal, 8-bit KV", figures.quantised_kv, positions))


@main.command()
@_MODEL
def update(model: str) -> None:
    """One update, by kind of operation."""
    for title, ops in zip(("Gradient", "Optimiser"), step.update(SHAPES[model], MAC), strict=True):
        click.echo(report.by_kind(title, ops))


@main.command("families")
@click.argument("names", nargs=-1, type=click.Choice(list(families.SHAPES)))
def other_families(names: tuple[str, ...]) -> None:
    """The launches of each family's decode pass, and of Qwen3.5's update."""
    for line in families.table(names or families.SHAPES):
        click.echo(line)


@main.command("speculation")
@click.option(
    "--data",
    envvar="PMETAL_PUBLIC_DATA",
    required=True,
    type=_FOLDER,
    help="The folder that holds gsm8k/train.jsonl.",
)
@click.option("--cache", default="output/metal-replay", type=Path, show_default=True)
@click.option("--prompts", default=MAC.prompts, type=click.IntRange(1), show_default=True)
@click.option("--max-tokens", default=512, type=click.IntRange(8), show_default=True)
@click.option(
    "--draft-tokens", multiple=True, default=(3, 8), type=click.IntRange(1, 32), show_default=True
)
@click.option("--measure", "measures", is_flag=True, help="Also time the real models here.")
def replay(
    data: Path,
    cache: Path,
    prompts: int,
    max_tokens: int,
    draft_tokens: tuple[int, ...],
    measures: bool,
) -> None:
    """The gain from drafts, on SmolLM2-360M's completions. The first run samples them."""
    if not (gsm8k := data / "gsm8k" / "train.jsonl").is_file():
        raise click.BadParameter(f"{gsm8k} does not exist.", param_hint="--data")
    work = replace(MAC, prompts=prompts, max_tokens=max_tokens)
    recorded = completions.recorded(cache, gsm8k, work)
    cases = [(drafter, most) for drafter in ("text", "model") for most in draft_tokens]
    replays = speculation.modelled((SMOLLM2_360M, SMOLLM2_135M), work, recorded, cases)
    measured = {case: completions.measured_gain(gsm8k, work, *case) for case in cases if measures}
    click.echo(f"{len(recorded)} completions, {sum(len(x.ids) for x in recorded):,} tokens\n")
    click.echo(report.speculation(replays, measured))


if __name__ == "__main__":
    main()
