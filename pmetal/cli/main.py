"""The `pmetal` command. A subcommand is imported only when it is asked for."""

import importlib
import os

import click
from click.shell_completion import CompletionItem

from pmetal import __version__
from pmetal.errors import Interrupted, PmetalError
from pmetal.reporting.notices import say, shown_notices

# Each is the function of that name in the module of that name.
COMMANDS = {
    "grpo": "Train by reinforcement learning.",
    "probe": "Check whether a run would learn, and how long it would take.",
    "train": "Fine-tune on worked solutions or chats, as a warm start.",
    "eval": "Measure a model, or compare adapters with their base.",
    "score": "Run the rewards on saved completions.",
    "report": "Show a run's curves and samples.",
    "chat": "Talk to a run, or compare it with its base side by side.",
    "export": "Write a run for llama.cpp, Ollama, LM Studio, mlx-lm or transformers.",
    "serve": "Serve a model on an OpenAI-compatible endpoint.",
    "doctor": "Check the device, BLAS and the Metal kernels.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"pmetal.cli.{cmd_name}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(n, help=h) for n, h in COMMANDS.items() if n.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> None:
        try:
            with shown_notices():
                super().invoke(ctx)
        except PmetalError as error:
            label = "Stopped" if isinstance(error, Interrupted) else "Error"
            say(f"{label}: {error}")
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            ctx.exit(Interrupted.exit_status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pmetal")
def main() -> None:
    """Teach language and vision models to reason by reinforcement learning."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it says that PyTorch is missing
