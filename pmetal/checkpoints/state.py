"""What a checkpoint holds besides tensors, and the keys under which state.json stores it.

A field with an alias is stored under that alias. `teacher` is the step source's state: the position
in the shuffled problems, how many groups DAPO has yet to replace, the curriculum, and the groups
that were sampled ahead. Random numbers come from the seed and a position, so need no state.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pmetal.models.record import TrainingRecord
from pmetal.records import ProblemScore


@dataclass(frozen=True)
class TrainerState:
    """The run's totals and held-out scores so far."""

    step: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    reward_sum: float = 0.0
    rewarded_steps: int = 0  # in which any reward scored a completion
    unscored_steps: int = 0  # in which the task's rewards scored none
    updated_steps: int = 0  # with a gradient that was finite and not zero
    skipped_updates: int = 0  # whose gradient was not finite
    evaluated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    score_name: Literal["accuracy", "reward", "loss"] | None = None
    first_score: float | None = None  # at step 0
    last_score: float | None = None
    first_scores: tuple[float | None, ...] = ()  # the same two, for each problem
    last_scores: tuple[float | None, ...] = ()
    first_truncated: tuple[bool, ...] = ()  # whether each of those samples was cut off
    last_truncated: tuple[bool, ...] = ()
    # The training problems' scores at their first draw. Supervised training has each step's loss.
    first_draws: tuple[ProblemScore, ...] = ()
    later_draws: tuple[ProblemScore, ...] = ()  # the latest few, once problems come again

    def without_held_out_scores(self) -> Self:
        return replace(self, best_step=None, best_score=None, first_score=None, first_scores=())

    def without_training_scores(self) -> Self:
        return replace(self, first_draws=(), later_draws=())


class SavedState(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, ser_json_inf_nan="constants")

    command: str
    settings: dict[str, Any]
    record: TrainingRecord | None = None  # format 1 has none
    lora_scale: float | None
    budget_bytes: list[int]  # of each rank's memory plan
    # Fingerprints, which a resumed run compares with its inputs.
    model: str
    dataset: str
    tokenizer: str | None = None
    rewards: dict[str, str] = {}  # of each reward's file or model
    eval_set: str | None = Field(default=None, alias="held_out")  # its rows and their measure
    scoring: str | None = None  # how the training problems are prompted, sampled and scored
    # The rest changes from step to step.
    trainer: TrainerState = Field(default=TrainerState(), alias="progress")
    updates: int = 0  # that the optimiser has made
    step_source: Any = Field(default=None, alias="teacher")
