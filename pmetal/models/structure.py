"""Finds a model's attention layers, recurrent layers and head by watching one lazy forward pass."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.models.head import Head
from pmetal.models.internals import Hooks, NotPackableError, Place
from pmetal.models.layout import AttentionLayer, Recurrence, RecurrentLayer
from pmetal.ops.scoring import Scoring

_SMALL, _LARGE = 2.0**-12, 2.0**40  # outputs of the head, far below any cap and far above it


@dataclass
class Structure:
    attention: list[AttentionLayer] = field(default_factory=list)
    recurrent: list[RecurrentLayer] = field(default_factory=list)
    calls: list[list[Any]] = field(default_factory=list)  # each block call's layers, in order
    head_place: Place = (None, None)
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def head(self) -> Head:
        """The layer is looked up each time, since an adapter may have replaced it."""
        owner, name = self.head_place
        return Head(owner[name], self.logit_scale, self.logit_cap)


def find_structure(hooks: Hooks, forward: Callable[[], mx.array]) -> Structure:
    """`forward` runs the model on one token. No weight is evaluated."""
    found = Structure()

    def noting(place: Place) -> Callable[[mx.array], mx.array]:
        layer = Head(place[0][place[1]])

        def call(hidden: mx.array) -> mx.array:
            found.head_place = place  # the last to be called
            return layer(hidden)

        return call

    heads = [(place, noting(place)) for place in hooks.possible_heads()]
    with hooks.applied(_Watcher(hooks, found).call_block, heads):
        forward()
    if found.head_place[0] is None:
        raise NotPackableError("its output layer is of its own kind")

    heads = [(found.head_place, lambda _: mx.array([[[_SMALL, _LARGE]]]))]
    with hooks.applied(_Watcher(hooks, Structure()).call_block, heads):
        found.logit_scale, found.logit_cap = scale_and_cap(forward())
    return found


def scale_and_cap(logits: mx.array) -> tuple[float, float | None]:
    """From what the model makes of a small and a large output of its head."""
    small, large = np.array(logits.astype(mx.float32)).ravel().tolist()
    scale = 1.0 if math.isclose(small, _SMALL, rel_tol=1e-6) else small / _SMALL
    return scale, large / scale if large < scale * _LARGE / 2 else None


class _Watcher:
    def __init__(self, hooks: Hooks, found: Structure) -> None:
        self._hooks, self._found = hooks, found
        self._keys: list[mx.array] = []  # of each attention layer

    def call_block(self, block: int, *args: Any, **kwargs: Any) -> Any:
        self._found.calls.append([])
        mixers = (functools.partial(method, block) for method in (self._attend, self._recur))
        with self._hooks.mixers[block].replaced(*mixers):
            return self._hooks.blocks[block](*args, **kwargs)

    def _attend(
        self, block: int, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
    ) -> mx.array:
        self._keys.append(k)
        source = next(n for n, earlier in enumerate(self._keys) if earlier is k)
        sizes = q.shape[1], k.shape[1], k.shape[3], v.shape[3]
        dtypes = frozenset(x.dtype for x in (q, k, v))
        layer = AttentionLayer(len(self._keys) - 1, source, block, *sizes, dtypes, scoring)
        self._found.attention.append(layer)
        self._found.calls[-1].append(layer)
        return mx.zeros((*q.shape[:3], v.shape[3]), q.dtype)

    def _recur(self, block: int, recurrence: Recurrence, inputs: Sequence[mx.array]) -> mx.array:
        state, index = recurrence.empty_state(*inputs), len(self._found.recurrent)
        layer = RecurrentLayer(index, block, state.shape[1:], state.dtype, type(recurrence).advance)
        self._found.recurrent.append(layer)
        self._found.calls[-1].append(layer)
        return recurrence(state, *(x[:, None] for x in inputs))[0][:, 0]
