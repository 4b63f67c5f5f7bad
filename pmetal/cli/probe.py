"""`pmetal probe`"""

import contextlib
import sys
import textwrap
from typing import Any

import click

from pmetal.cli.options import print_json, settings_command
from pmetal.config.commands import ProbeSettings
from pmetal.reporting.text import duration, figure, inert
from pmetal.training.signals import relax_gpu_watchdog

_BAR = 32  # characters, for all of the problems


@settings_command(ProbeSettings)
def probe(settings: ProbeSettings, as_json: bool) -> None:
    """Check whether a run would learn, and how long it would take, without training.

    It takes the flags or the --config of `pmetal grpo`.
    """
    relax_gpu_watchdog()
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is the result's
        from pmetal.commands.probe import run

        result = run(settings)
    if as_json:
        print_json(result)
    else:
        click.echo(inert(_render(result)))


def _render(result: dict[str, Any]) -> str:
    lines = []
    for one in result["examples"]:
        gold = f", gold {one['gold'][:40]}" if one["gold"] else ""
        cut = ", cut off" if one["truncated"] else ""
        lines.append(f"{one['origin']}{gold}: reward {figure(one['reward'])}{cut}")
        lines.append("    " + textwrap.shorten(one["completion"], 300, placeholder=" ..."))
    if result["pass_rates"]:
        lines += ["", "pass rate  problems"]
        for row in result["pass_rates"]:
            bar = "#" * max(1, _BAR * row["problems"] // result["problems"])
            lines.append(f"{row['rate']:>9.0%}  {row['problems']:>8}  {bar}")
    lengths = result["lengths"]
    facts = {
        "sampled": f"{result['problems']} problems x {result['samples']}",
        "mean reward": figure(result["mean_reward"]),
        "zero variance": f"{result['zero_variance']:.0%} of the groups",
        "cut off": f"{result['truncated']:.0%} of the completions",
        "length": f"median {lengths['median']:g} tokens, longest {lengths['max']}",
        "estimated time": f"{duration(result['estimated_seconds'])} for {result['steps']} steps",
    }
    if "keep" in result:
        facts["kept"] = f"{result['kept']} rows, in {result['keep']}"
    lines += ["", *(f"{name:<16}{value}" for name, value in facts.items())]
    return "\n".join([*lines, "", *result["advice"]])
