"""`pmetal grpo`"""

from pmetal.cli.options import settings_command
from pmetal.cli.training import run_and_print
from pmetal.config.commands import GrpoSettings


@settings_command(GrpoSettings)
def grpo(settings: GrpoSettings, as_json: bool) -> None:
    """Train by reinforcement learning: sample groups of completions, and favour the better ones."""
    run_and_print(settings, as_json)
