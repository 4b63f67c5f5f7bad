"""mlx-vlm's decoder blocks over packed tokens. What we assume of their internals is here.

Features and positions follow from a span's prompt, never from its ids or an earlier call. So no
row sees another's positions, and a placeholder that the model samples is an ordinary token.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from pmetal.models.head import Head
from pmetal.models.internals import PassThroughCache
from pmetal.models.layout import Span
from pmetal.models.lora import LoRAState
from pmetal.models.packed import PackedModel, PassInputs
from pmetal.models.vision.features import FeatureCache
from pmetal.models.vision.processors import Processor
from pmetal.records import Prompt


@dataclass(frozen=True)
class _Images:
    places: mx.array  # of the placeholders, among the packed tokens
    features: mx.array  # [levels, places, 1, hidden]


@dataclass(frozen=True)
class _QwenInputs(PassInputs):
    rotation: tuple[mx.array, mx.array]  # cos and sin, each [tokens, 1, head size]
    images: _Images | None


class PackedVisionModel(PackedModel):
    """Features take their placeholders' places, and the rest is a text model's work."""

    def __init__(self, model: nn.Module, lora_state: LoRAState, processor: Processor) -> None:
        self.processor = processor
        self.features = FeatureCache(functools.partial(processor.encode, model))
        self.decoder = getattr(model.language_model, "model", model.language_model)
        super().__init__(model, lora_state, model.language_model)

    def inputs(self, ids: mx.array, spans: Sequence[Span]) -> PassInputs:
        positions = super().inputs(ids, spans).positions
        return PassInputs(self._merged(ids, self._images(spans)), positions)

    def forward(self, inputs: PassInputs, caches: list[PassThroughCache]) -> mx.array:
        h = inputs.tokens
        for layer, cache in enumerate(caches):
            h = self.call_block(layer, h, inputs, cache)
        return Head(self.text.get("lm_head", self.decoder.embed_tokens))(self.decoder.norm(h))

    def call_block(self, layer: int, h: mx.array, inputs: PassInputs, cache: Any) -> mx.array:
        return self.decoder.layers[layer](h, None, cache)

    def _merged(self, ids: mx.array, images: _Images | None) -> mx.array:
        h = self.decoder.embed_tokens(ids[:, None])
        if images:
            h[images.places] = images.features[0].astype(h.dtype)
        return h

    def _images(self, spans: Sequence[Span]) -> _Images | None:
        places, features, packed = [], [], 0
        for span in spans:
            if span.prompt.images and span.start < len(span.prompt.ids):
                every = self._placeholders(span.prompt)
                first, end = np.searchsorted(every, [span.start, span.start + span.length]).tolist()
                if first < end:
                    whole = mx.concatenate([self.features[s] for s in span.prompt.images], axis=1)
                    features.append(whole[:, first:end, None])
                    places.append(every[first:end] - span.start + packed)
            packed += span.length
        if not places:
            return None
        return _Images(mx.array(np.concatenate(places)), mx.concatenate(features, axis=1))

    def _placeholders(self, prompt: Prompt) -> np.ndarray:
        return np.flatnonzero(np.array(prompt.ids) == self.processor.placeholder_id)


class PackedQwenVLModel(PackedVisionModel):
    """Adds rotary positions in time, height and width, and Qwen3-VL's deeper features."""

    def inputs(self, ids: mx.array, spans: Sequence[Span]) -> PassInputs:
        images = self._images(spans)
        h = self._merged(ids, images)
        positions = mx.array(np.concatenate(list(map(self._positions, spans)), axis=1), mx.int32)
        # Given cos and sin, a block rotates with ordinary operations. Given positions on a Mac,
        # it would run a Metal kernel that no test here can reach.
        rotation = self.blocks[0].self_attn.rotary_emb(h, positions[:, :, None])
        return _QwenInputs(h, positions[0], rotation, images)

    def call_block(self, layer: int, h: mx.array, inputs: PassInputs, cache: Any) -> mx.array:
        assert isinstance(inputs, _QwenInputs)
        # The block makes positions from the cache's offset if it has none, even with a rotation.
        h = self.decoder.layers[layer](h, None, cache, inputs.positions, inputs.rotation)
        if (images := inputs.images) and layer + 1 < len(images.features):
            h = h.at[images.places].add(images.features[layer + 1].astype(h.dtype))
        return h

    def _positions(self, span: Span) -> np.ndarray:
        """[3, length]. An image's tokens spread over its grid, and take up its longer side."""
        prompt, end = span.prompt, span.start + span.length
        grids = [self.processor.grid(source) for source in prompt.images]
        if span.start >= len(prompt.ids) or not grids:
            saved = sum(columns * rows - max(columns, rows) for columns, rows in grids)
            return np.tile(np.arange(span.start, end) - saved, (3, 1))
        positions = np.tile(np.arange(max(end, len(prompt.ids))), (3, 1))
        places = self._placeholders(prompt)
        for columns, rows in grids:
            start, count = places[0], columns * rows
            within = np.indices((1, rows, columns)).reshape(3, count)
            positions[:, start : start + count] = positions[0, start] + within
            positions[:, start + count :] -= count - max(columns, rows)
            places = places[count:]
        return positions[:, span.start : end]
