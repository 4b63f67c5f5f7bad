"""Splits a step's completions into minibatches, and sets each completion's weight in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from pmetal.objective.presets import Algorithm
from pmetal.records import Completion, Group

Advantage = float | tuple[float, ...]  # of a whole completion, or of each of its tokens


@dataclass(frozen=True)
class Sample:
    """A completion to train on, with its advantage and its weight in the loss.

    The weight is one over the loss's normaliser. It is computed for the whole minibatch, so that
    splitting it into micro-batches or over ranks cannot change the gradient.
    """

    group: Group
    completion: Completion
    advantage: Advantage
    weight: float  # multiplies the loss of each of its tokens


Batch = tuple[Sample, ...]


def minibatches(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[Advantage | None]],
    algorithm: Algorithm,
    max_length: int,
) -> list[Batch]:
    """Returns one minibatch for each of the step's updates, of equal size and in order.

    Keeping the order lets a group's completions share their prompt. A masked or unscored completion
    is in no minibatch. As in TRL, it still counts as a sequence in the normaliser, and an unscored
    one's tokens count too.
    """
    entries = [
        (group, completion, advantage)
        for group, of_group in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, of_group, strict=True)
    ]

    def length(completion: Completion) -> int:
        return 0 if algorithm.mask_truncated and completion.truncated else completion.length

    updates = min(algorithm.updates_per_step, len(entries))
    tokens = sum(length(completion) for _, completion, _ in entries)

    def normaliser(completion: Completion, sequences: int) -> float:
        return {
            "sequence": sequences * completion.length,
            "token": tokens / updates,
            "constant": sequences * max_length,
        }[algorithm.normaliser]

    parts = (
        entries[len(entries) * i // updates : len(entries) * (i + 1) // updates]
        for i in range(updates)
    )
    return [
        tuple(
            Sample(group, completion, advantage, 1 / normaliser(completion, len(part)))
            for group, completion, advantage in part
            if advantage is not None and length(completion)
        )
        for part in parts
    ]
