"""Runs mlx-lm's decoder blocks, unchanged, over tokens packed end to end.

To a block, each token is a batch row of length one with its own rotary offset, so nothing outside
attention computes padding. A `TokenLayout` says which tokens attend to which. That is all that
differs between a prefill, a decode step and a training pass. This module holds our assumptions
about mlx-lm's internals.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pmetal.models.families import FAMILIES
from pmetal.models.gates import Gates
from pmetal.models.head import Head
from pmetal.models.lora import LoRAState
from pmetal.models.stacked import StackedProjections
from pmetal.ops.rope import SharedRope
from pmetal.records import Prompt

# `run(arrange, state)` calls a recurrent block. `arrange` takes a packed [tokens, ...] array to the
# [rows, length, ...] that the block is to see, and `state` is mlx-lm's cache for those rows.
Arrange = Callable[[mx.array], mx.array]
RunRecurrent = Callable[[Arrange, Any], mx.array]
# The two methods of a `TokenLayout`.
Attend = Callable[[int, mx.array, mx.array, mx.array, float, int | None], mx.array]
Recur = Callable[[int, RunRecurrent], mx.array]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of a sequence that begins with `prompt`."""

    prompt: Prompt
    start: int
    length: int


class TokenLayout(Protocol):
    @property
    def spans(self) -> Sequence[Span]: ...

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
    ) -> mx.array:
        """Each of q, k, v and the result is [tokens, heads, head size]."""

    def recur(self, layer: int, run: RunRecurrent) -> mx.array:
        """The recurrent block's output, [tokens, hidden]."""


@dataclass(frozen=True)
class Embedded:
    hidden: mx.array  # [tokens, 1, hidden]
    positions: mx.array  # [tokens]


class PackedModel:
    """The text policy. A vision policy overrides `embed` and `call_block`."""

    def __init__(self, model: nn.Module, lora_state: LoRAState) -> None:
        self.model, self.lora_state = model, lora_state
        text = getattr(model, "language_model", model)
        self.decoder = getattr(text, "model", text)
        self.blocks: list[nn.Module] = self.decoder.layers
        self.head = Head(text.get("lm_head", self.decoder.embed_tokens))
        self.text_parts: list[nn.Module] = [
            self.decoder,
            self.head.layer,
        ]  # what `--train-mode full` trains
        self._gates, self._rope = Gates(model), SharedRope()
        self.projections = StackedProjections(self.blocks)
        self.recurrent = [getattr(block, "is_linear", False) for block in self.blocks]
        self._windows = [
            getattr(block, "window", None) for block in self.blocks
        ]  # see `corrections`

    def hidden(
        self,
        ids: mx.array,
        layout: TokenLayout,
        wanted: mx.array | None = None,
        token_keys: mx.array | None = None,
        recompute: bool = False,
    ) -> mx.array:
        """What the head reads, for the packed tokens at `wanted`: [wanted, hidden]."""
        embedded = self.embed(ids, layout.spans)
        h = embedded.hidden
        for layer, block in enumerate(self.blocks):
            if recompute:
                # One checkpoint spans prompts and completions, so no K or V escapes it.
                def run(h: mx.array, weights: Any, layer: int = layer) -> mx.array:
                    self.blocks[layer].update(weights)
                    return self._run(layer, h, embedded, layout.attend, layout.recur, token_keys)

                # With `h` first, MLX reaches a block's gradients before the block below it.
                h = mx.checkpoint(run)(h, block.trainable_parameters())
            else:
                h = self._run(layer, h, embedded, layout.attend, layout.recur, token_keys)
        h = h.squeeze(1)
        return self.decoder.norm(h if wanted is None else h[wanted])

    def decode(self, embedded: Embedded, attend: Attend, recur: Recur) -> mx.array:
        """Like `hidden`, for a few tokens: it stacks projections, and cannot be differentiated."""
        h = embedded.hidden
        with self.projections.applied():
            for layer in range(len(self.blocks)):
                h = self._run(layer, h, embedded, attend, recur, None)
        return self.decoder.norm(h.squeeze(1))

    def embed(self, ids: mx.array, spans: Sequence[Span]) -> Embedded:
        h = self.decoder.embed_tokens(ids[:, None])
        if FAMILIES[self.model.model_type].scales_embeddings:
            h *= mx.array(h.shape[-1] ** 0.5, mx.bfloat16).astype(h.dtype)
        ranges = [np.arange(span.start, span.start + span.length, dtype=np.int32) for span in spans]
        return Embedded(h, mx.array(np.concatenate(ranges)))

    def call_block(self, layer: int, h: mx.array, embedded: Embedded, cache: Any) -> mx.array:
        return self.blocks[layer](h, None, cache)

    def _run(
        self,
        layer: int,
        h: mx.array,
        embedded: Embedded,
        attend: Attend,
        recur: Recur,
        keys: mx.array | None,
    ) -> mx.array:
        block = self.blocks[layer]

        def run_recurrent(arrange: Arrange, state: Any) -> mx.array:
            with (
                self._gates.replaced(),
                self.lora_state.keyed(None if keys is None else arrange(keys)),
            ):
                return block(arrange(h.squeeze(1)), None, state)

        def attention(q: mx.array, k: mx.array, v: mx.array, *_: Any, **options: Any) -> mx.array:
            q, k, v = q.squeeze(2), k.squeeze(2), v.squeeze(2)
            return attend(layer, q, k, v, options["scale"], self._windows[layer])[:, :, None]

        if self.recurrent[layer]:
            return recur(layer, run_recurrent)[:, None]
        with (
            _attention_of(block, attention),
            self._gates.replaced(),
            self._rope.replaced(),
            self.lora_state.keyed(keys),
        ):
            return self.call_block(layer, h, embedded, _PassThrough(embedded.positions))


@dataclass(frozen=True)
class _PassThrough:
    """The cache that a block sees. The layout, which sees the queries too, does the storing."""

    offset: mx.array

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values


@contextlib.contextmanager
def _attention_of(block: nn.Module, attend: Callable[..., mx.array]) -> Iterator[None]:
    names = vars(sys.modules[type(block.self_attn).__module__])
    original = names["scaled_dot_product_attention"]
    names["scaled_dot_product_attention"] = attend
    try:
        yield
    finally:
        names["scaled_dot_product_attention"] = original
