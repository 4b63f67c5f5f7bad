"""Prints the report in a terminal: each run's results, the main curves and some completions."""

import io
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise

import plotille
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from pmetal.reporting.curves import Chart, charts_for, downsample
from pmetal.reporting.history import RunHistory, differing_settings
from pmetal.reporting.samples import SampledGroup, groups_at
from pmetal.reporting.text import duration, figure, inert

_COLOURS = ["cyan", "yellow", "magenta", "green", "blue", "red"]
_ROWS = 7
_SPIKE = 0.2  # of a plot's height: a step this far from its neighbours' mean gets a dot
_AXIS = 9  # columns to the left of a plot


def print_report(runs: Sequence[RunHistory], step: int | None = None) -> None:
    """Shows all groups of `step`, or else the best and worst completion of one recent group."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a completion may hold any character
        sys.stdout.reconfigure(errors="replace")
    console = Console(markup=False, emoji=False, highlight=False)
    for index, run in enumerate(runs):
        console.print(Group(*_overview(run, _COLOURS[index % len(_COLOURS)]), ""))
    if differences := differing_settings(runs):
        table = Table.grid(padding=(0, 2))
        for name, values in [("setting", [run.name for run in runs]), *differences.items()]:
            table.add_row(*(Text(inert(cell)) for cell in (name, *values)))
        console.print(table, "")
    across = max(1, min(3, console.width // 40))
    width = max(10, min(70, console.width // across - _AXIS - 2))
    charts = [chart for section in charts_for(runs).values() for chart in section]
    if console.encoding.startswith("utf"):  # the plots are made of Braille
        plots = [_plot(chart, runs, width) for chart in charts if chart.in_terminal]
        console.print(Columns(plots, padding=(0, 1, 1, 0)))
    for run in runs:
        if step is not None:
            groups = groups_at(run, step)
        else:
            latest = groups_at(run, run.steps, max_characters=500)
            groups = sorted(latest, key=lambda group: not group.has_spread)[:1]
        for group in groups:
            console.print(Group("", *_group(run, group, in_full=step is not None)))


def _overview(run: RunHistory, colour: str) -> Iterator[RenderableType]:
    yield Text.assemble(
        (inert(run.name), f"bold {colour}"),
        f"  {run.progress}, {run.status}  ",
        (inert(run.description()), "dim"),
    )
    rows = Table.grid(padding=(0, 2))
    rows.add_column(style="dim", no_wrap=True)
    if series := run.series.get(run.main_metric):
        rows.add_row(run.main_metric, " → ".join(map(figure, series.ends())))
    for key in ("eval/accuracy", "eval/reward"):
        if series := run.series.get(key):
            first, last, best = series.values[0], series.values[-1], series.values.argmax()
            rows.add_row(
                key,
                f"{figure(first)} → {figure(last)}, "
                f"best {figure(series.values[best])} at step {series.steps[best]:,}",
            )
    if spent := run.seconds():
        total = sum(spent.values())
        shares = ", ".join(f"{label} {seconds / total:.0%}" for label, seconds in spent.items())
        rows.add_row("time", f"{duration(total)}: {shares}")
    if run.verdict:
        rows.add_row("verdict", Text(inert(run.verdict)))
    for step, warning in run.warnings:
        rows.add_row(f"step {step:,}", Text(inert(warning), "yellow"))
    yield Padding(rows, (0, 0, 0, 2), expand=False)


def _plot(chart: Chart, runs: Sequence[RunHistory], width: int) -> Text:
    curves = {
        index: downsample(run.series[chart.key], width)
        for index, run in enumerate(runs)
        if chart.key in run.series
    }
    first = min(int(runs[index].series[chart.key].steps[0]) for index in curves)
    last = max(int(runs[index].series[chart.key].steps[-1]) for index in curves)
    low = min(min(curve.low) for curve in curves.values())
    high = max(max(curve.high) for curve in curves.values())

    # Points are scaled to just inside the unit square, since plotille omits its upper edges.
    def across(steps: list[float]) -> list[float]:
        return [0.999 * (step - first) / (last - first or 1) for step in steps]

    def up(values: list[float]) -> list[float]:
        return [0.999 * (value - low) / (high - low or 1) for value in values]

    canvas = plotille.Canvas(width, _ROWS)
    for index, curve in curves.items():
        colour, xs = _COLOURS[index % len(_COLOURS)], across(curve.steps)
        for extreme in (curve.mean, curve.low, curve.high):
            for x, y, mean in zip(xs, up(extreme), up(curve.mean), strict=True):
                if y == mean or abs(y - mean) > _SPIKE:
                    canvas.point(x, y, color=colour)
        for start, end in pairwise(zip(xs, up(curve.mean), strict=True)):
            canvas.line(*start, *end, color=colour)

    plot = Text(no_wrap=True, overflow="crop")
    plot.append(" " * _AXIS + inert(chart.title)[:width] + "\n", "bold")
    labels = {0: high, _ROWS - 1: low} if high > low else {_ROWS - 1: low}
    for number, row in enumerate(canvas.plot().splitlines()):
        label = f"{figure(labels[number]):.8}┤" if number in labels else "│"
        plot.append(label.rjust(_AXIS), "dim").append(Text.from_ansi(row)).append("\n")
    plot.append(
        " " * _AXIS + f"{first:,}" + f"step {last:,}".rjust(width - len(f"{first:,}")), "dim"
    )
    return plot


def _group(run: RunHistory, group: SampledGroup, in_full: bool) -> Iterator[RenderableType]:
    samples = sorted(group.samples, key=lambda s: (s.reward is None, -(s.reward or 0)))
    heading = f"{run.name}, step {group.step:,}"
    if not in_full and len(samples) > 2:
        heading += f": the best and worst of {len(samples)}"
        samples = [samples[0], samples[-1]]
    yield Text(inert(heading), "bold")
    yield Padding(Text(inert(group.prompt.rstrip()), "dim"), (0, 0, 0, 2), expand=False)
    for sample in samples:
        colour = "green" if (sample.advantage or 0) > 0 else "red" if sample.advantage else "none"
        terms = "  ".join(f"{name} {figure(value)}" for name, value in sample.terms.items())
        yield Text.assemble(
            (
                f"\n  reward {figure(sample.reward)}",
                f"bold {colour}" if sample.advantage else "bold",
            ),
            (inert(f"  advantage {figure(sample.advantage)}  {terms}"), "dim"),
        )
        if reasons := sample.reasons(group.gold):
            yield Padding(Text(inert(" ".join(reasons)), colour), (0, 0, 0, 2), expand=False)
        yield Padding(Text(inert(sample.transcript or sample.text)), (0, 0, 0, 4), expand=False)
