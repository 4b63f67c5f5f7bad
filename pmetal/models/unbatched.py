"""The unbatched path: runs mlx-lm's own forward pass, on one sequence at a time."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from pmetal.models.gates import Gates
from pmetal.models.head import Head
from pmetal.models.lora import LoRAState
from pmetal.models.pack import Pack
from pmetal.ops import cpu


class UnbatchedModel:
    def __init__(self, model: nn.Module, lora_state: LoRAState) -> None:
        self.model, self.lora_state = model, lora_state
        self.blocks: list[nn.Module] = model.layers
        self.head = Head(None)
        self.text_parts: list[nn.Module] = [model]
        self._gates = Gates(model)

    def make_cache(self) -> list[Any]:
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
                # Unlike the packed families, such a model may evaluate arrays as it runs.
                with cpu.queued(None), self._gates.replaced(), self.lora_state.keyed(keys):
                    return self.model(ids[places][None])[0]

            return (mx.checkpoint(run) if recompute else run)(self.model.trainable_parameters())

        logits, start = [], 0
        for tree in layout.trees:
            trunk = mx.arange(start, start + len(tree.trunk))
            start += len(trunk)
            for number, branch in enumerate(tree.branches or [()]):
                whole = call(mx.concatenate([trunk, mx.arange(start, start + len(branch))]))
                logits.append(whole[len(trunk) :] if number else whole)
                start += len(branch)
        return mx.concatenate(logits)[wanted]
