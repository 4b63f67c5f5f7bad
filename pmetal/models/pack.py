"""Lays out a training pass: each group's prompt once, then its distinct completions, unpadded."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from pmetal.models.layout import AttentionLayer, Recurrence, RecurrentLayer, Span
from pmetal.ops.causal import causal_attention
from pmetal.ops.noise import as_words, key_of
from pmetal.ops.scoring import Scoring
from pmetal.records import Group, Prompt, Turn, shared_length

Ids = tuple[int, ...]

_MOST_PADDED = 192  # tokens; padding a longer branch costs more than an attention call of its own


@dataclass(frozen=True)
class Tree:
    """The distinct sequences that some turns of one group are read from."""

    prompt: Prompt
    draw: int
    trunk: Ids  # what they all begin with
    branches: list[Ids]  # what follows; none begins another; longest first

    @classmethod
    def of(cls, group: Group, turns: Sequence[Turn]) -> "Tree":
        contexts = sorted({turn.context for turn in turns})
        trunk = contexts[0][: shared_length(contexts[0], contexts[-1])]
        ordered = sorted({_inputs(turn)[len(trunk) :] for turn in turns} - {()})
        followers = itertools.zip_longest(ordered, ordered[1:], fillvalue=())
        branches = [ids for ids, following in followers if following[: len(ids)] != ids]
        return cls(group.prompt, group.draw.number, trunk, sorted(branches, key=len, reverse=True))

    @property
    def size(self) -> int:
        return len(self.trunk) + sum(map(len, self.branches))


class Pack:
    """A `TokenLayout` for the log-probs of some groups' turns."""

    def __init__(self, members: Sequence[tuple[Group, Sequence[Turn]]]) -> None:
        self.trees = [Tree.of(group, turns) for group, turns in members]
        self.spans: list[Span] = []
        self._pieces: list[_Piece] = []
        ids: list[int] = []
        targets: dict[tuple[int, int], int] = {}  # (packed position, next token) -> its number
        order: list[int] = []
        for tree, (_, turns) in zip(self.trees, members, strict=True):
            trunk_at, branch_at = len(ids), {}
            ids += tree.trunk
            self.spans.append(Span(tree.prompt, 0, len(tree.trunk)))
            for branch in tree.branches:
                branch_at[branch] = len(ids)
                ids += branch
                self.spans.append(Span(tree.prompt, len(tree.trunk), len(branch)))
            self._pieces += [_Piece([len(tree.trunk)], is_trunk=True)] if tree.trunk else []
            bundles = bundled(list(map(len, tree.branches)))
            self._pieces += [_Piece(lengths, has_trunk=bool(tree.trunk)) for lengths in bundles]

            ordered, shared = sorted(tree.branches), len(tree.trunk)
            for turn in turns:
                rest = _inputs(turn)[shared:]
                at = branch_at[ordered[bisect.bisect_left(ordered, rest)]] if rest else 0
                for position, token in enumerate(turn.ids, start=len(turn.context) - 1):
                    place = trunk_at + position if position < shared else at + position - shared
                    order.append(targets.setdefault((place, token), len(targets)))

        self.ids = mx.array(ids, mx.int32)
        self.places, self.tokens = mx.array(list(targets), mx.int32).T  # of each distinct target
        self.order = mx.array(order, mx.int32)  # the target of each token of each turn
        self._cuts = list(itertools.accumulate(piece.size for piece in self._pieces))[:-1]

    def token_keys(self, seed: int) -> mx.array:
        """[tokens, 2]. Each depends on the text up to its token, and not on how that is packed."""
        keys: list[int] = []
        for tree in self.trees:
            trunk = list(itertools.accumulate(tree.trunk, key_of, initial=key_of(seed, tree.draw)))
            keys += trunk[1:]
            for branch in tree.branches:
                keys += list(itertools.accumulate(branch, key_of, initial=trunk[-1]))[1:]
        return as_words(keys)

    def attend(
        self, layer: AttentionLayer, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
    ) -> mx.array:
        outputs = []
        trunk: list[mx.array] = []
        for piece, *packed in zip(self._pieces, *map(self._split, (q, k, v)), strict=True):
            queries, *kv = (piece.pad(x).swapaxes(1, 2) for x in packed)
            if piece.is_trunk:
                trunk = kv
            elif piece.has_trunk:
                pairs = zip(trunk, kv, strict=True)
                kv = [mx.concatenate([_repeat(t, len(own)), own], axis=2) for t, own in pairs]
            mixed = causal_attention(queries, kv[0], kv[1], scoring)
            outputs.append(piece.unpad(mixed.swapaxes(1, 2)))
        return mx.concatenate(outputs)

    def recur(
        self, layer: RecurrentLayer, recurrence: Recurrence, inputs: Sequence[mx.array]
    ) -> mx.array:
        outputs, trunk = [], layer.empty_state()
        for piece, *packed in zip(self._pieces, *map(self._split, inputs), strict=True):
            before = _repeat(trunk if piece.has_trunk else layer.empty_state(), len(piece.lengths))
            mixed, after = recurrence(before, *map(piece.pad, packed))
            trunk = after if piece.is_trunk else trunk
            outputs.append(piece.unpad(mixed))
        return mx.concatenate(outputs)

    def _split(self, x: mx.array) -> list[mx.array]:
        return list(mx.split(x, self._cuts)) if self._cuts else [x]


@dataclass(frozen=True)
class _Piece:
    """Rows that share one call of attention or a recurrence, padded on the right.

    They are a trunk, or some of its branches.
    """

    lengths: list[int]
    is_trunk: bool = False
    has_trunk: bool = False

    @property
    def size(self) -> int:
        return sum(self.lengths)

    def pad(self, x: mx.array) -> mx.array:
        x = x[self._indices[0]] if self._indices else x
        return mx.unflatten(x, 0, (len(self.lengths), -1))

    def unpad(self, x: mx.array) -> mx.array:
        x = x.flatten(0, 1)
        return x[self._indices[1]] if self._indices else x

    @cached_property
    def _indices(self) -> tuple[mx.array, mx.array] | None:
        real = (np.arange(self.lengths[0]) < np.array(self.lengths)[:, None]).ravel()
        if real.all():
            return None
        return mx.array(real.cumsum(dtype=np.int32) - 1), mx.array(np.flatnonzero(real), mx.int32)


def bundled(lengths: list[int]) -> list[list[int]]:
    """Short branches of like length go together, but padding never doubles attention's work."""
    bundles: list[list[int]] = []
    for length in lengths:
        longest = bundles[-1][0] if bundles else 0
        if length != longest and not length < longest <= min(2 * length, _MOST_PADDED):
            bundles.append([])
        bundles[-1].append(length)
    return bundles


def _inputs(turn: Turn) -> Ids:
    return turn.context + turn.ids[:-1]  # nothing is predicted from the last token


def _repeat(x: mx.array, rows: int) -> mx.array:
    return mx.broadcast_to(x, (rows, *x.shape[1:]))
