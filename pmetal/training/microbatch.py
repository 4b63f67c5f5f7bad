"""Splits a minibatch into micro-batches that fit in memory, for gradient accumulation."""

import itertools
from collections.abc import Iterator, Sequence

from pmetal.memory.plan import MERGE_UP_TO, micro_batch_limit
from pmetal.models.pack import Tree
from pmetal.objective.batch import Sample
from pmetal.records import Group, Turn


def microbatches(samples: Sequence[Sample], limit: int) -> list[list[Sample]]:
    """Returns micro-batches of at most `limit` tokens, counting a shared prompt once.

    A completion is never split, even if it is longer. The split changes the gradient only by
    rounding.
    """
    micro_batches: list[list[Sample]] = []
    used = 0
    for group, members in _by_group(samples):
        for part in _parts(members, min(limit, micro_batch_limit(len(group.prompt.ids)))):
            size = _size(part)
            if not micro_batches or used + size > min(limit, MERGE_UP_TO):
                micro_batches.append([])
                used = 0
            micro_batches[-1] += part
            used += size
    return micro_batches


def turns_by_group(samples: Sequence[Sample]) -> list[tuple[Group, list[Turn]]]:
    return [
        (group, [turn for sample in members for turn in sample.completion.turns])
        for group, members in _by_group(samples)
    ]


def _by_group(samples: Sequence[Sample]) -> Iterator[tuple[Group, list[Sample]]]:
    for _, run in itertools.groupby(samples, key=lambda sample: id(sample.group)):
        members = list(run)
        yield members[0].group, members


def _parts(members: list[Sample], limit: int) -> list[list[Sample]]:
    """Splits one group's samples into parts of at most `limit` tokens. Each repeats the prompt."""
    if _size(members) <= limit:
        return [members]
    parts = [members[:1]]
    for sample in members[1:]:
        if _size([*parts[-1], sample]) > limit:
            parts.append([])
        parts[-1].append(sample)
    return parts


def _size(samples: list[Sample]) -> int:
    return sum(Tree.of(group, turns).size for group, turns in turns_by_group(samples))
