"""Lays out a pass in which each of some sequences goes on from what it has read so far."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from pmetal.models.layout import AttentionLayer, Recurrence, RecurrentLayer, Span
from pmetal.ops.causal import causal_attention
from pmetal.ops.scoring import Scoring

KVByLayer = dict[int, list[mx.array]]  # keys and values, each [length, kv heads, head size]


@dataclass
class Past:
    """What the layers keep of one sequence's first `length` tokens."""

    length: int = 0
    kv: KVByLayer = field(default_factory=dict)  # a sliding layer's is its last window
    states: dict[int, mx.array] = field(default_factory=dict)  # by recurrent layer, [1, ...]

    @property
    def arrays(self) -> list[mx.array]:
        return [*itertools.chain(*self.kv.values()), *self.states.values()]

    def up_to(self, length: int) -> "Past | None":
        """Returns a copy for fewer tokens, or None if that takes what the layers have dropped."""
        if length == self.length:
            return Past(length, dict(self.kv), dict(self.states))
        if self.states or any(len(keys) < self.length for keys, _ in self.kv.values()):
            return None
        return Past(length, {layer: [x[:length] for x in kv] for layer, kv in self.kv.items()})


class Prefill:
    """A `TokenLayout`. It adds each span to its `Past`."""

    def __init__(self, spans: list[Span], pasts: list[Past]) -> None:
        self.spans = spans
        ends = itertools.accumulate(span.length for span in spans)
        self._tokens = [slice(end - s.length, end) for s, end in zip(spans, ends, strict=True)]
        self._pasts = pasts
        self._earlier = [dict(past.kv) for past in pasts]  # layers that share KV need it too
        for span, past in zip(spans, pasts, strict=True):
            past.length += span.length

    def attend(
        self, layer: AttentionLayer, q: mx.array, k: mx.array, v: mx.array, scoring: Scoring
    ) -> mx.array:
        outputs = []
        for tokens, past, earlier in zip(self._tokens, self._pasts, self._earlier, strict=True):
            kv = [k[tokens], v[tokens]]
            if layer.source in earlier:
                kv = [mx.concatenate(list(x)) for x in zip(earlier[layer.source], kv, strict=True)]
            if layer.has_kv:
                past.kv[layer.index] = [x[-(scoring.window or 0) :] for x in kv]
            queries, keys, values = (x.swapaxes(0, 1)[None] for x in (q[tokens], *kv))
            outputs.append(causal_attention(queries, keys, values, scoring)[0].swapaxes(0, 1))
        return mx.concatenate(outputs)

    def recur(
        self, layer: RecurrentLayer, recurrence: Recurrence, inputs: Sequence[mx.array]
    ) -> mx.array:
        outputs = []
        for tokens, past in zip(self._tokens, self._pasts, strict=True):
            state = past.states.get(layer.index, layer.empty_state())
            mixed, past.states[layer.index] = recurrence(state, *(x[None, tokens] for x in inputs))
            outputs.append(mixed[0])
        return mx.concatenate(outputs)
