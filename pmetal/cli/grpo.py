"""`pmetal grpo`"""

from pmetal.cli.options import settings_command
from pmetal.cli.training import run_and_print
from pmetal.config.commands import GrpoSettings

_EXAMPLE = """\
pmetal grpo --model Qwen/Qwen3-0.6B --dataset problems.jsonl \\
    --eval-fraction 0.1 -o output/mine
pmetal chat output/mine --compare

A row of problems.jsonl: {"problem": "What is 12 x 31?", "solution": "372"}"""
_MAIN_FLAGS = (
    *("model", "dataset", "reward", "output", "eval_fraction", "max_steps"),
    *("max_completion_length", "thinking", "learning_rate", "train_mode", "dry_run", "resume"),
)


@settings_command(GrpoSettings, example=_EXAMPLE, main_flags=_MAIN_FLAGS)
def grpo(settings: GrpoSettings, as_json: bool) -> None:
    """Train by reinforcement learning: sample groups of completions, and favour the better ones."""
    run_and_print(settings, as_json)
