"""`pmetal eval`"""

import contextlib
import sys
from typing import Any

import click

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import EvalSettings
from pmetal.reporting.text import figure, inert


@settings_command(EvalSettings)
def eval(settings: EvalSettings, as_json: bool) -> None:
    """Measure a model on held-out problems, or compare each --adapter with its base.

    The measure is accuracy, or the rewards that are given. A run's adapter is loaded and prompted
    as it was trained.
    """
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is the result's
        from pmetal.commands.evaluate import run
        from pmetal.distributed.world import World

        result = run(settings)
    if World().rank > 0:
        return
    if as_json:
        print_json(result)
    else:
        click.echo(_render(result))


def _render(result: dict[str, Any]) -> str:
    samples, metric = result["samples"], result["metric"]
    sides: dict[str, Any] = {name: result[name] for name in ("base", "adapter") if name in result}
    if several := result.get("adapters"):
        sides = {"base": result["base"]} | {f"adapter {n}": a for n, a in enumerate(several, 1)}
    columns = {name: _cells(side, samples, metric) for name, side in sides.items()}
    rows = [["", *columns]]
    rows += [
        [name, *(cells.get(name, "-") for cells in columns.values())] for name in columns["base"]
    ]
    split = f" of the {result['split']} split" if result["split"] else ""
    lines = [
        f"{_some(result['problems'], 'problem')}{split}, {_some(samples, 'sample')} each, "
        f"at temperature {result['temperature']:g}",
        *_overlap(result),
        "",
        *(f"{name:<14}" + "".join(f"{cell:>16}" for cell in cells) for name, *cells in rows),
    ]
    for number, side in enumerate(several or (), 1):
        lines += ["", f"Adapter {number} is {side['path']}."]
        lines += _change(f"Against the base, adapter {number}", side["difference"], metric)
        if number > 1:
            lines += _change("Against adapter 1, it", side["difference_from_first"], metric)
    if "difference" in result and not several:
        lines += ["", *_change("The adapter", result["difference"], metric)]
    return inert("\n".join(lines))


def _overlap(result: dict[str, Any]) -> list[str]:
    if not result["overlap"]:
        return []
    if result["held_out"]:
        return [f"Left out, since they were trained on: {_some(result['overlap'], 'problem')}."]
    return ["All of them were trained on, so these are not held-out figures."]


def _change(subject: str, change: dict[str, Any], metric: str) -> list[str]:
    size = (
        f"{100 * change[metric]:+.1f} points" if metric == "accuracy" else f"{change[metric]:+.3g}"
    )
    verdict = "exceeds the noise" if change["significant"] else "is within the noise"
    return [
        f"{subject} is better on {_some(change['better'], 'problem')} and worse on "
        f"{change['worse']}.",
        f"The difference of {size} {verdict} (p = {change['p_value']:.2g}).",
    ]


def _cells(side: dict[str, Any], samples: int, metric: str) -> dict[str, str]:
    bounds: Any = side["interval"] or (None, None)
    low, high = bounds
    if metric == "accuracy":
        cells = {
            "accuracy": f"{side['accuracy']:.1%}",
            "95% interval": f"{100 * low:.1f}-{high:.1%}",
        }
    else:
        cells = {
            "reward": figure(side["reward"]),
            "95% interval": f"{figure(low)} to {figure(high)}",
        }
    shares = {name: x for name, x in side.items() if name.startswith("pass@") and name != "pass@1"}
    shares |= {"majority vote": side["majority"]} if samples > 1 and metric == "accuracy" else {}
    return cells | {
        **{name: f"{share:.1%}" for name, share in shares.items()},
        "mean length": f"{side['mean_length']:.1f}",
        "truncated": f"{side['clipped_ratio']:.1%}",
    }


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
