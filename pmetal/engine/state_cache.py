"""The recurrent layers' states while decoding: one row for each running sequence.

A state cannot forget a token. So a pass with drafts leaves the states as they were, and keeps the
recurrences' inputs. The next pass advances each row over those that turned out right.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from pmetal.engine import sequence
from pmetal.engine.sequence import DecodeInput, Prefix
from pmetal.models.layout import Recurrence, RecurrentLayer


class StatePass(NamedTuple):
    """The arrays of one pass's recurrences. A compiled pass takes them all as inputs."""

    # By layer, [its state]. The pass puts the new state in its place or, with `grid`, adds inputs.
    layers: list[list[mx.array]]
    # For drafts: the tokens of each sequence, [sequences, most], and each token's place in that.
    grid: list[mx.array]

    def recur(
        self, layer: RecurrentLayer, recurrence: Recurrence, inputs: Sequence[mx.array]
    ) -> mx.array:
        own = self.layers[layer.index]
        if not self.grid:
            mixed, own[0] = recurrence(own[0], *(x[:, None] for x in inputs))
            return mixed.squeeze(1)
        own += [x[self.grid[0]] for x in inputs]
        return recurrence(*own)[0].flatten(0, 1)[self.grid[1]]


@dataclass
class _Rows:
    seqs: list[sequence.Sequence | None]  # None for padding, or once it has finished
    read: list[int]  # how many tokens of its completion each state has read
    layers: list[list[mx.array]]  # as in `StatePass`

    def row(self, n: int) -> "_Rows":
        index = mx.array([n])  # a slice would keep all the rows in memory
        return _Rows([self.seqs[n]], [self.read[n]], [[x[index] for x in xs] for xs in self.layers])


class StateCache:
    def __init__(self, layers: Sequence[RecurrentLayer]) -> None:
        self._layers = layers
        self._prompts: dict[Prefix, _Rows] = {}
        self._batch = _Rows([], [], [])
        self._waiting: dict[sequence.Sequence, _Rows] = {}  # those that the last pass left out

    @property
    def arrays(self) -> list[mx.array]:
        every = [self._batch, *self._prompts.values(), *self._waiting.values()]
        return [x for rows in every for of_layer in rows.layers for x in of_layer]

    def add_prompt(self, prefix: Prefix, states: Mapping[int, mx.array]) -> None:
        self._prompts[prefix] = _Rows([None], [0], [[states[x.index]] for x in self._layers])

    def begin_pass(
        self, inputs: list[DecodeInput], rows: int, token_rows: int, is_draft: bool
    ) -> StatePass:
        """`rows` and `token_rows` count the pass's sequences and tokens with their padding."""
        if not self._layers:
            return StatePass([], [])
        seqs = [*(item.seq for item in inputs), *[None] * (rows - len(inputs))]
        starts = {item.seq: item.start for item in inputs}
        if seqs == self._batch.seqs:
            states = self._advanced(self._batch, starts)
        else:
            states = self._regrouped(starts, rows)
        has_drafts = is_draft or any(item.count > 1 for item in inputs)
        read = [starts[seq] + (not has_drafts) if seq else 0 for seq in seqs]
        self._batch = _Rows(seqs, read, [[state] for state in states])
        return StatePass(self._batch.layers, _grid(inputs, rows, token_rows) if has_drafts else [])

    def read(self, seq: sequence.Sequence) -> tuple[int, dict[int, mx.array]]:
        """Returns a number of the completion's tokens, all or all but one, and their states."""
        if seq in self._batch.seqs:
            rows = self._batch.row(self._batch.seqs.index(seq))
        else:
            rows = self._waiting.get(seq) or self._prompts[seq.prefix]
        count = max(rows.read[0], len(seq.ids) - 1)
        return count, dict(enumerate(self._advanced(rows, {seq: count})))

    def release(self, owner: Prefix | sequence.Sequence) -> None:
        if isinstance(owner, Prefix):
            self._prompts.pop(owner, None)
            return
        self._waiting.pop(owner, None)
        self._batch.seqs = [None if seq is owner else seq for seq in self._batch.seqs]
        if not any(self._batch.seqs):
            self._batch = _Rows([], [], [])

    def _advanced(self, rows: _Rows, starts: Mapping[sequence.Sequence, int]) -> list[mx.array]:
        pairs = zip(rows.seqs, rows.read, strict=True)
        counts = [starts[seq] - read if seq and seq in starts else 0 for seq, read in pairs]
        if not any(counts):
            return [state for state, *_ in rows.layers]
        lengths, by_layer = mx.array(counts), zip(self._layers, rows.layers, strict=True)
        return [layer.advance(state, lengths, *inputs) for layer, (state, *inputs) in by_layer]

    def _regrouped(self, starts: Mapping[sequence.Sequence, int], rows: int) -> list[mx.array]:
        """The states of another set of sequences. A new one starts from its prompt's."""
        batch = self._batch
        self._waiting |= {
            seq: batch.row(n) for n, seq in enumerate(batch.seqs) if seq and seq not in starts
        }
        parts = [batch] if any(seq in starts for seq in batch.seqs) else []
        order = []
        for seq in starts:
            if seq in batch.seqs:
                order.append(batch.seqs.index(seq))
                continue
            own = self._waiting.pop(seq, None) or self._prompts[seq.prefix]
            if not parts or parts[-1] is not own:
                parts.append(own)
            order.append(sum(len(part.seqs) for part in parts) - 1)
        index = mx.array(order + order[:1] * (rows - len(order)))
        by_layer = zip(*(self._advanced(part, starts) for part in parts), strict=True)
        return [mx.concatenate(list(states))[index] for states in by_layer]


def _grid(inputs: list[DecodeInput], rows: int, token_rows: int) -> list[mx.array]:
    most = 1 << (max(item.count for item in inputs) - 1).bit_length()  # so that traces are few
    counts = np.array([item.count for item in inputs] + [0] * (rows - len(inputs)))
    is_token = np.arange(most) < counts[:, None]
    tokens = (is_token.cumsum() - 1).reshape(rows, most)
    places = np.resize(np.flatnonzero(is_token), token_rows)
    return [mx.array(tokens, mx.int32), mx.array(places, mx.int32)]
