"""`pmetal eval`"""

import contextlib
import sys
from typing import Any

import click

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import EvalSettings


@settings_command(EvalSettings)
def eval(settings: EvalSettings, as_json: bool) -> None:
    """Measure accuracy and pass@k. With --adapter, compare the adapter with its base.

    The model and prompt settings of a run's adapter default to those in the run's config.toml.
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
    samples = result["samples"]
    columns = {
        side: _cells(result[side], samples) for side in ("base", "adapter") if side in result
    }
    rows = [["", *columns]]
    rows += [[name, *(cells[name] for cells in columns.values())] for name in columns["base"]]
    lines = [
        f"{_some(result['problems'], 'problem')}, {_some(samples, 'sample')} each, "
        f"at temperature {result['temperature']:g}",
        "",
        *(f"{name:<14}" + "".join(f"{cell:>15}" for cell in cells) for name, *cells in rows),
    ]
    if change := result.get("difference"):
        verdict = "exceeds the noise" if change["significant"] else "is within the noise"
        lines += [
            "",
            f"The adapter is better on {_some(change['better'], 'problem')} and worse on "
            f"{change['worse']}.",
            f"The difference of {100 * change['accuracy']:+.1f} points {verdict} "
            f"(p = {change['p_value']:.2g}).",
        ]
    return "\n".join(lines)


def _cells(side: dict[str, Any], samples: int) -> dict[str, str]:
    low, high = side["interval"]
    shares = {name: x for name, x in side.items() if name.startswith("pass@") and name != "pass@1"}
    shares |= {"majority vote": side["majority"]} if samples > 1 else {}
    return {
        "accuracy": f"{side['accuracy']:.1%}",
        "95% interval": f"{100 * low:.1f}-{high:.1%}",
        **{name: f"{share:.1%}" for name, share in shares.items()},
        "mean length": f"{side['mean_length']:.1f}",
        "truncated": f"{side['clipped_ratio']:.1%}",
    }


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
