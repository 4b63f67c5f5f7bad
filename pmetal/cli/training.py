"""Runs `pmetal grpo` or `pmetal train`, and prints its summary."""

import contextlib
import importlib
import sys
from typing import Any

import click

from pmetal.cli.options import print_json
from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.errors import Interrupted
from pmetal.reporting.text import inert
from pmetal.training.signals import Stopper, relax_gpu_watchdog

_REWARD_INPUTS = {"strings": "strings (--reward-messages gives messages)", "messages": "messages"}


def run_and_print(settings: GrpoSettings | TrainSettings, as_json: bool) -> None:
    relax_gpu_watchdog()
    with contextlib.redirect_stdout(sys.stderr):  # libraries print, and stdout is the result's
        from pmetal.distributed.heartbeat import connect

        connect()  # before the slow imports: MLX gives up on a rank that is 15 s late
        with Stopper() as stopper:  # importing takes seconds, and a signal should end as any other
            command = importlib.import_module(f"pmetal.commands.{settings.command}")
        if stopper.reason:
            raise Interrupted(f"{stopper.reason}. The run was still loading, and wrote nothing.")
        summary = command.run(settings)
    if summary["output"] is None:  # only rank 0 prints
        return
    if as_json:
        print_json(summary)
    else:
        click.echo(inert(_preview(summary) if "dry_run" in summary else _result(summary)))


def _preview(summary: dict[str, Any]) -> str:
    tokens = summary["prompt_tokens"]
    facts = {
        "problems": f"{summary['problems']} ({summary['skipped_rows']} rows skipped)",
        "prompt tokens": f"median {tokens['median']:g}, longest {tokens['max']}",
        "steps": summary["steps"],
        **(
            {"reward functions get": _REWARD_INPUTS[kind]}
            if (kind := summary["reward_input"])
            else {}
        ),
        "output": summary["output"],
        "device": summary["device"],
        **{
            name.replace("_gb", " GB").replace("_", " "): f"{x:.2f}" if isinstance(x, float) else x
            for name, x in summary["memory_plan"].items()
        },
    }
    table = "\n".join(f"{name:<24}{value}" for name, value in facts.items())
    return f"The first prompt, as the model reads it:\n\n{summary['prompt']}\n\n{table}"


def _result(summary: dict[str, Any]) -> str:
    reward, loss = summary.get("reward_mean"), summary.get("train_loss")
    if loss is None:
        return "No step was taken."
    outcome = f"mean loss {loss:.3f}" if reward is None else f"mean reward {reward:.3f}"
    steps = f"{summary['steps']} step{'' if summary['steps'] == 1 else 's'}"
    lines = [f"{steps} in {summary['wall_s']:.0f} s, {outcome}. The run is in {summary['output']}"]
    lines.append(summary["verdict_details"]["text"])
    if (scores := summary["held_out"]) and scores["step"]:
        form = "Held-out {metric}: {before:.2f} before training, {after:.2f} after step {step}"
        lines.append(form.format(**scores))
    return "\n".join(lines)
