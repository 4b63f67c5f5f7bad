"""The fallback path: runs a model's own forward pass on whole sequences, with mlx-lm's caches."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from pmetal.models.head import Head
from pmetal.models.internals import Gates
from pmetal.models.lora import LoRAState
from pmetal.models.pack import Pack, bundled
from pmetal.ops import cpu

Caches = list[Any]  # one for each layer


class FallbackModel:
    """If it `is_batched`, a call takes several sequences. Otherwise it takes one."""

    def __init__(self, model: nn.Module, lora_state: LoRAState, is_batched: bool) -> None:
        self.model = self.text = model
        self.lora_state, self.is_batched = lora_state, is_batched
        self.blocks: list[nn.Module] = model.layers
        self.head = Head(None)
        self._gates = Gates(model)

    def make_caches(self) -> Caches:
        return make_prompt_cache(self.model)

    def hidden(
        self,
        ids: mx.array,
        layout: Pack,
        wanted: mx.array,
        token_keys: mx.array | None = None,
        recompute: bool = False,
    ) -> mx.array:
        """As `PackedModel.hidden`, but these are the logits themselves."""

        def call(places: mx.array) -> mx.array:
            def run(weights: Any) -> mx.array:
                self.model.update(weights)
                keys = None if token_keys is None else token_keys[places]
                # Unlike a packed model, this one may evaluate arrays as it runs.
                with cpu.queued(None), self._gates.replaced(), self.lora_state.keyed(keys):
                    return self.model(ids[places])

            return (mx.checkpoint(run) if recompute else run)(self.model.trainable_parameters())

        logits, start = [], 0
        for tree in layout.trees:
            trunk, start = np.arange(start, start + len(tree.trunk)), start + len(tree.trunk)
            lengths = list(map(len, tree.branches)) or [0]
            # Recomputing saves memory only if each call is small.
            is_together = self.is_batched and not recompute
            for number, bundle in enumerate(bundled(lengths) if is_together else zip(lengths)):
                rows = []
                for length in bundle:
                    own = np.concatenate([trunk, np.arange(start, start + length)])
                    rows.append(np.pad(own, (0, bundle[0] - length), "edge"))
                    start += length
                whole = call(mx.array(np.stack(rows), mx.int32))
                for row, length in enumerate(bundle):
                    first = len(trunk) if number or row else 0
                    logits.append(whole[row, first : len(trunk) + length])
        return mx.concatenate(logits)[wanted]


def regrouped(batch: Caches, staying: list[int], joining: list[Caches]) -> Caches:
    """Keeps some rows of a batch's caches, and adds copies of single sequences' after them."""
    for cache in batch if staying else ():
        cache.filter(staying)
    merged = [of_layer[0].merge(list(of_layer)) for of_layer in zip(*joining, strict=True)]
    if staying and joining:
        for cache, added in zip(batch, merged, strict=True):
            cache.extend(added)
    return batch if staying else merged
