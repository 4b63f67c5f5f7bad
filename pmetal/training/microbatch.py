"""Cuts a minibatch into passes that fit in memory. That changes the gradient only by rounding."""

import itertools
from collections.abc import Iterator, Sequence

from pmetal.memory.plan import JOIN_UP_TO, pass_limit
from pmetal.models.pack import Tree
from pmetal.objective.batch import Sample
from pmetal.records import Group, Turn


def microbatches(samples: Sequence[Sample], limit: int) -> list[list[Sample]]:
    """`limit` is in token positions. A completion is never divided, even if it is longer."""
    passes: list[list[Sample]] = []
    used = 0
    for group, members in _by_group(samples):
        for part in _parts(members, min(limit, pass_limit(len(group.prompt.ids)))):
            size = _size(part)
            if not passes or used + size > min(limit, JOIN_UP_TO):
                passes.append([])
                used = 0
            passes[-1] += part
            used += size
    return passes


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
