"""Runs a model's own forward pass over tokens that are packed end to end.

To the model, each token is a batch row of length one with its own position, so nothing computes
padding except attention and recurrences. A `TokenLayout` carries those out. It is all that differs
between a prefill, a decode step and a training pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from pmetal.models.head import Head
from pmetal.models.internals import Gates, Hooks, PassThroughCache
from pmetal.models.layout import Attend, Recur, Span, TokenLayout
from pmetal.models.lora import LoRAState
from pmetal.models.stacked import StackedProjections
from pmetal.models.structure import find_structure
from pmetal.ops.rope import SharedRope
from pmetal.ops.scoring import Scoring
from pmetal.records import Prompt


@dataclass(frozen=True)
class PassInputs:
    tokens: mx.array  # their ids, [tokens, 1], or for a vision model their embeddings
    positions: mx.array  # [tokens]


class PackedModel:
    """The text policy. A vision policy overrides `inputs` and `forward`.

    Building one evaluates no weight. It raises some error if the model cannot run this way, but
    only `trial.py` shows that the results are right.
    """

    def __init__(
        self, model: nn.Module, lora_state: LoRAState, text: nn.Module | None = None
    ) -> None:
        self.model, self.lora_state = model, lora_state
        self.text = text or model  # the language model, which `--train-mode full` trains
        self._hooks, self._gates, self._rope = Hooks(self.text), Gates(model), SharedRope()
        self.blocks = self._hooks.blocks
        self.projections = StackedProjections(self.blocks)
        token = self.inputs(mx.array([0]), [Span(Prompt((0,), ""), 0, 1)])
        self.structure = find_structure(
            self._hooks, lambda: self.forward(token, self._hooks.caches(token.positions))
        )

    @property
    def head(self) -> Head:
        return self.structure.head()

    def hidden(
        self,
        ids: mx.array,
        layout: TokenLayout,
        wanted: mx.array | None = None,
        token_keys: mx.array | None = None,
        recompute: bool = False,
    ) -> mx.array:
        """What the head reads, for the packed tokens at `wanted`: [wanted, hidden]."""
        inputs = self.inputs(ids, layout.spans)
        h = self._run(inputs, layout.attend, layout.recur, token_keys, recompute)
        return h if wanted is None else h[wanted]

    def decode(self, inputs: PassInputs, attend: Attend, recur: Recur) -> mx.array:
        """Like `hidden`, for a few tokens: it stacks projections, and cannot be differentiated."""
        with self.projections.applied(), self.lora_state.decoding():
            return self._run(inputs, attend, recur, None, recompute=False)

    def inputs(self, ids: mx.array, spans: Sequence[Span]) -> PassInputs:
        ranges = [np.arange(span.start, span.start + span.length, dtype=np.int32) for span in spans]
        return PassInputs(ids[:, None], mx.array(np.concatenate(ranges)))

    def forward(self, inputs: PassInputs, caches: list[PassThroughCache]) -> mx.array:
        return self.model(inputs.tokens, cache=caches)

    def _run(
        self,
        inputs: PassInputs,
        attend: Attend,
        recur: Recur,
        keys: mx.array | None,
        recompute: bool,
    ) -> mx.array:
        calls, hidden = iter(self.structure.calls), []

        def call(number: int, *args: Any, **kwargs: Any) -> Any:
            layers = next(calls)

            def run(args: Any, kwargs: Any) -> Any:
                own = iter(layers)

                def attention(q: mx.array, k: mx.array, v: mx.array, scoring: Scoring) -> mx.array:
                    q, k, v = q.squeeze(2), k.squeeze(2), v.squeeze(2)
                    return attend(next(own), q, k, v, scoring)[:, :, None]

                with (
                    self._hooks.mixers[number].replaced(attention, lambda *x: recur(next(own), *x)),
                    self._gates.replaced(),
                    self._rope.replaced(),
                    self.lora_state.keyed(keys),
                ):
                    return self.blocks[number](*args, **kwargs)

            # One checkpoint spans prompts and completions, so no K or V escapes it.
            return (_checkpointed(run, self.blocks[number]) if recompute else run)(args, kwargs)

        def head(h: mx.array) -> mx.array:
            hidden.append(h)
            return h  # MLX is lazy, so what the model does with this is never computed

        with self._hooks.applied(call, [(self.structure.head_place, head)]):
            self.forward(inputs, self._hooks.caches(inputs.positions))
        return hidden[0].squeeze(1)


def _checkpointed(function: Callable[..., Any], block: nn.Module) -> Callable[..., Any]:
    """`mx.checkpoint` would differentiate with respect to positions too, so it gets only floats."""

    def call(*args: Any) -> Any:
        shape: list[Any] = []  # of the result, with `float` in place of each float array

        def run(floats: list[mx.array], weights: Any) -> list[mx.array]:
            block.update(weights)
            given = iter(floats)
            result = function(*tree_map(lambda x: next(given) if _is_float(x) else x, args))
            shape[:] = [tree_map(lambda x: float if _is_float(x) else x, result)]
            return _floats_in(result)

        # With the weights last, MLX reaches a block's gradients before the block below it.
        results = iter(mx.checkpoint(run)(_floats_in(args), block.trainable_parameters()))
        return tree_map(lambda x: next(results) if x is float else x, shape[0])

    return call


def _is_float(x: Any) -> bool:
    return isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)


def _floats_in(tree: Any) -> list[mx.array]:
    return list(filter(_is_float, dict(tree_flatten([tree])).values()))
