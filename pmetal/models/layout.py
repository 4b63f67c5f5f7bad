"""What a packed model and its callers share: the layers that mix tokens, and a pass's layout."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from pmetal.ops.scoring import Scoring
from pmetal.records import Prompt


class Recurrence(Protocol):
    """Reads inputs of [rows, length, ...], and has a state of [rows, ...] whatever their length."""

    def empty_state(self, *inputs: mx.array) -> mx.array:
        """One row's state before any token."""

    def __call__(self, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
        """Returns the outputs, and the state after them."""

    def advance(self, state: mx.array, lengths: mx.array, *inputs: mx.array) -> mx.array:
        """Returns the state after each row's first `lengths` inputs."""


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    index: int  # among the attention layers
    source: int  # the layer whose keys and values it reads: itself, or an earlier one
    block: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtypes: frozenset[mx.Dtype]  # of the queries, keys and values
    scoring: Scoring

    @property
    def has_kv(self) -> bool:
        return self.source == self.index


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    index: int  # among the recurrent layers
    block: int
    shape: tuple[int, ...]  # of one sequence's state
    dtype: mx.Dtype
    advance: Callable[..., mx.array]  # its recurrence's

    def empty_state(self) -> mx.array:
        return mx.zeros((1, *self.shape), self.dtype)


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of a sequence that begins with `prompt`."""

    prompt: Prompt
    start: int
    length: int


# The two methods of a `TokenLayout`.
Attend = Callable[[AttentionLayer, mx.array, mx.array, mx.array, Scoring], mx.array]
Recur = Callable[[RecurrentLayer, Recurrence, Sequence[mx.array]], mx.array]


def by_layer(parts: Iterable[tuple[Sequence[AttentionLayer], Attend]]) -> Attend:
    """Joins functions that each attend for some of the layers."""
    functions = {layer: attend for layers, attend in parts for layer in layers}
    return lambda layer, *arrays: functions[layer](layer, *arrays)


class TokenLayout(Protocol):
    """Knows which of a pass's packed tokens follow which."""

    @property
    def spans(self) -> Sequence[Span]: ...

    def attend(
        self, layer: AttentionLayer, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
    ) -> mx.array:
        """Each of q, k, v and the result is [tokens, heads, head size]."""

    def recur(
        self, layer: RecurrentLayer, recurrence: Recurrence, inputs: Sequence[mx.array]
    ) -> mx.array:
        """Each input and the result is [tokens, ...]."""
