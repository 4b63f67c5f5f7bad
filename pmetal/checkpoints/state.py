"""What a checkpoint holds besides tensors, and the keys under which state.json stores it."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field


@dataclass(frozen=True)
class TrainerState:
    """The run's totals and held-out scores so far."""

    step: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    reward_sum: float = 0.0
    rewarded_steps: int = 0
    evaluated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    score_name: str | None = None
    first_score: float | None = None
    last_score: float | None = None


class SavedState(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, ser_json_inf_nan="constants")

    command: str
    settings: dict[str, Any]
    model: str  # a fingerprint, as are the next two
    dataset: str
    eval_set: str | None = Field(default=None, alias="held_out")
    lora_scale: float | None
    budget_bytes: list[int]  # of each rank's memory plan
    # The rest changes from step to step.
    trainer: TrainerState = Field(default=TrainerState(), alias="progress")
    updates: int = 0  # that the optimiser has made
    step_source: Any = Field(default=None, alias="teacher")
