"""The description of a run that reporters receive before its first step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RunFacts:
    method: str  # an algorithm's name, or "sft"
    total_steps: int
    resumed_step: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)  # resolved settings, as plain values
