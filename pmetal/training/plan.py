"""Decides, before anything is allocated, how much runs at once."""

from dataclasses import dataclass
from pathlib import Path

from pmetal.config.sections import ModelSettings, WeightSettings
from pmetal.ops import device
from pmetal.rollout.scheduler import Budget


@dataclass(frozen=True)
class Work:
    """The largest that a command's work can be."""

    prompt_tokens: int
    completion_tokens: int
    group_size: int
    groups: int  # sampled together


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    rollout: Budget
    pass_tokens: int  # the most positions in a training pass
    recompute: bool  # gradient checkpointing

    def facts(self) -> dict[str, float | bool]:
        """For `--dry-run` and the log's first line."""
        return {
            "budget_gb": self.budget_bytes / 1e9,
            "rollout_rows": self.rollout.rows,
            "micro_batch_tokens": self.pass_tokens,
            "gradient_checkpointing": self.recompute,
        }


def plan_memory(folder: Path, settings: ModelSettings, work: Work) -> Plan:
    """`settings` are a command's: the plan counts whichever sections they have."""
    budget = int(settings.max_memory * 1e9) if settings.max_memory else device.working_set_bytes()
    recompute = isinstance(settings, WeightSettings) and settings.gradient_checkpointing == "on"
    return Plan(budget, Budget(), 4096, recompute)
