"""Cuts a step's completions into minibatches, and fixes each one's share of the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from pmetal.objective.presets import Algorithm
from pmetal.records import Completion, Group

Advantage = float | tuple[float, ...]  # of a whole completion, or of each of its tokens


@dataclass(frozen=True)
class Sample:
    """`weight` is one over the normaliser. It is settled here, for the whole minibatch, so that
    no later split into micro-batches or over ranks can change the gradient."""

    group: Group
    completion: Completion
    advantage: Advantage
    weight: float  # of each of its tokens


Batch = tuple[Sample, ...]


def minibatches(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[Advantage | None]],
    algorithm: Algorithm,
    max_length: int,
) -> list[Batch]:
    """Contiguous and equal in size, so that a group's completions stay with their prompt.

    A completion that is masked or unscored is in no batch. As in TRL it still counts as a
    sequence, and an unscored one's tokens count too.
    """
    rows = [
        (group, completion, advantage)
        for group, of_group in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, of_group, strict=True)
    ]

    def length(completion: Completion) -> int:
        return 0 if algorithm.mask_truncated and completion.truncated else completion.length

    updates = min(algorithm.updates_per_step, len(rows))
    tokens = sum(length(completion) for _, completion, _ in rows)

    def normaliser(completion: Completion, sequences: int) -> float:
        return {
            "sequence": sequences * completion.length,
            "token": tokens / updates,
            "constant": sequences * max_length,
        }[algorithm.normaliser]

    parts = (
        rows[len(rows) * i // updates : len(rows) * (i + 1) // updates] for i in range(updates)
    )
    return [
        tuple(
            Sample(group, completion, advantage, 1 / normaliser(completion, len(part)))
            for group, completion, advantage in part
            if advantage is not None and length(completion)
        )
        for part in parts
    ]
