"""Prints the meter's figures as Markdown tables."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import asdict

from benchmarks.metal.chips import CHIPS, M4_MAX, Chip, Op, Totals
from benchmarks.metal.measured import Measured
from benchmarks.metal.speculation import THIN, Replayed
from benchmarks.metal.step import Decode, Step
from benchmarks.metal.workload import Shape, Workload

_PARTS = {
    "peer_sampling": "Sampling: mlx-lm-lora",
    "mlx_lm_sampling": "Sampling: mlx-lm, all rows at once",
    "sampling": "Sampling: pmetal",
    "partial_sampling": "Sampling: pmetal, `--partial-rollouts`",
    "peer_update": "Update: mlx-lm-lora",
    "update": "Update: pmetal",
}


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:], ""])


def calibration(speeds: Mapping[Shape, float], published: Mapping[Shape, float]) -> str:
    rows = [
        (shape.name, f"{speed:.1f}", f"{published[shape]:.1f}", f"{speed / published[shape]:.2f}")
        for shape, speed in speeds.items()
    ]
    return table(("mlx-lm's tokens/s, one stream, M4 Max", "Modelled", "Published", "Ratio"), rows)


def decode(shape: Shape, work: Workload, figures: Decode) -> str:
    own = work.completions * work.median_tokens
    shared, repeated = (own + n * work.prompt_tokens for n in (work.prompts, work.completions))

    def row(name: str, ops: list[Op], positions: int, host_s: float | None) -> list[str]:
        total = Totals.of(ops, M4_MAX, positions)
        counts = [f"{total.launches:,}", f"{total.bytes / 1e6:,.0f}", f"{total.flops / 1e9:.0f}"]
        busy = [f"{1e3 * Totals.of(ops, chip, positions).seconds:.1f}" for chip in CHIPS]
        host = f"{1e3 * host_s:.2f} ({host_s / figures.mlx_lm_host_s:.2f})" if host_s else ""
        return [name, *counts, *busy, host]

    header = [f"{shape.name}: a pass of {work.completions}", "Launches", "MB", "GFLOP"]
    header += [f"Modelled GPU ms, {chip.name}" for chip in CHIPS] + ["Host ms here (ratio)"]
    rows = [
        row("mlx-lm", figures.mlx_lm, repeated, figures.mlx_lm_host_s),
        row("pmetal", figures.pmetal, shared, figures.host_s),
        row("pmetal, 8-bit KV", figures.quantised_kv, shared, None),
    ]
    return table(header, rows)


def step(shape: Shape, steps: Mapping[str, Step], measured: Measured | None) -> str:
    header = [f"{shape.name}: a step", "Launches", "GB", "TFLOP"]
    header += [f"Modelled s, {chip}" for chip in steps] + ["Measured s, here"] * bool(measured)
    timed, rows = asdict(measured) if measured else {}, []
    for part, name in _PARTS.items():
        one = getattr(steps[M4_MAX.name], part)
        rows.append(
            [name, f"{one.launches:,.0f}", f"{one.bytes / 1e9:,.0f}", f"{one.flops / 1e12:.1f}"]
        )
        rows[-1] += [f"{getattr(on_chip, part).seconds:.2f}" for on_chip in steps.values()]
        rows[-1] += [f"{timed[part]:.2f}" if part in timed else ""] * bool(measured)
    for part, name in (("sampling", "on-policy"), ("partial_sampling", "`--partial-rollouts`")):
        speedups = [f"{x.speedup(getattr(x, part)):.2f}x" for x in steps.values()]
        rows.append([f"Against mlx-lm-lora, {name}", "", "", "", *speedups, *[""] * bool(measured)])
    return table(header, rows)


def by_kind(title: str, ops: list[Op], kv_positions: int = 0) -> str:
    kinds = collections.defaultdict(list)
    for op in ops:
        kinds[op.kind].append(op)
    totals = {kind: Totals.of(some, M4_MAX, kv_positions) for kind, some in kinds.items()}
    whole = Totals.of(ops, M4_MAX, kv_positions)
    ordered = sorted(totals.items(), key=lambda item: -item[1].seconds)
    rows = [
        (
            kind,
            f"{x.launches:,}",
            f"{x.bytes / 1e6:,.1f}",
            f"{x.flops / 1e9:,.1f}",
            f"{1e3 * x.seconds:,.2f}",
        )
        for kind, x in [*ordered, ("All", whole)]
    ]
    if whole.flops:
        rows.append(
            ("The FLOPs alone", "", "", "", f"{1e3 * whole.flops / M4_MAX.flops_per_s:,.2f}")
        )
    return table((title, "Launches", "MB", "GFLOP", "Modelled ms, M4 Max"), rows)


def speculation(
    replays: Mapping[tuple[Chip, str | None, int], Replayed],
    measured: Mapping[tuple[str, int], float],
) -> str:
    header = ["Drafts", "Chip", "Accepted", f"Tokens a pass, up to {THIN} sequences"]
    header += ["Modelled gain in those", "Modelled gain on the whole"]
    rows = []
    for (chip, drafter, most), one in replays.items():
        name = f"From {drafter}, up to {most}" if drafter else "None"
        gains = [f"{gain:.2f}x" for gain in one.gains(replays[chip, None, 0])]
        accepted = f"{one.accepted:,} of {one.drafted:,}" if drafter else ""
        rows.append([name, chip.name, accepted, f"{one.thin_tokens / one.thin_passes:.1f}", *gains])
        if measured:
            rows[-1].append(f"{measured[drafter, most]:.2f}x" if drafter else "1.00x")
    return table(header + ["Measured gain on the whole, here"] * bool(measured), rows)
