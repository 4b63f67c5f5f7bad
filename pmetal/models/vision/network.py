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

from pmetal.models.lora import Switches
from pmetal.models.network import Embedded, Network, Span
from pmetal.models.vision.features import FeatureCache
from pmetal.models.vision.processors import Processor
from pmetal.records import Prompt


@dataclass(frozen=True)
class _Pictures:
    places: mx.array  # of the placeholders, among the packed tokens
    features: mx.array  # [levels, places, 1, hidden]


@dataclass(frozen=True)
class _QwenEmbedded(Embedded):
    rotation: tuple[mx.array, mx.array]  # cos and sin, each [tokens, 1, head size]
    pictures: _Pictures | None


class VisionNetwork(Network):
    """Features take their placeholders' places, and the rest is a text model's work."""

    def __init__(self, model: nn.Module, switches: Switches, processor: Processor) -> None:
        super().__init__(model, switches)
        self.processor = processor
        self.features = FeatureCache(functools.partial(processor.encode, model))

    def embed(self, ids: mx.array, spans: Sequence[Span]) -> Embedded:
        ranges = [np.arange(span.start, span.start + span.length, dtype=np.int32) for span in spans]
        return Embedded(self._merged(ids, self._pictures(spans)), mx.array(np.concatenate(ranges)))

    def _merged(self, ids: mx.array, pictures: _Pictures | None) -> mx.array:
        h = self.decoder.embed_tokens(ids[:, None])
        if pictures:
            h[pictures.places] = pictures.features[0].astype(h.dtype)
        return h

    def _pictures(self, spans: Sequence[Span]) -> _Pictures | None:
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
        return _Pictures(mx.array(np.concatenate(places)), mx.concatenate(features, axis=1))

    def _placeholders(self, prompt: Prompt) -> np.ndarray:
        return np.flatnonzero(np.array(prompt.ids) == self.processor.placeholder_id)


class QwenNetwork(VisionNetwork):
    """Adds rotary positions in time, height and width, and Qwen3-VL's deeper features."""

    def embed(self, ids: mx.array, spans: Sequence[Span]) -> Embedded:
        pictures = self._pictures(spans)
        h = self._merged(ids, pictures)
        positions = mx.array(np.concatenate(list(map(self._positions, spans)), axis=1), mx.int32)
        # Given cos and sin, a block rotates with ordinary operations. Given positions on a Mac,
        # it would run a Metal kernel that no test here can reach.
        rotation = self.blocks[0].self_attn.rotary_emb(h, positions[:, :, None])
        return _QwenEmbedded(h, positions[0], rotation, pictures)

    def call_block(self, layer: int, h: mx.array, embedded: Embedded, cache: Any) -> mx.array:
        assert isinstance(embedded, _QwenEmbedded)
        # The block makes positions from the cache's offset if it has none, even with a rotation.
        h = self.blocks[layer](h, None, cache, embedded.positions, embedded.rotation)
        if (pictures := embedded.pictures) and layer + 1 < len(pictures.features):
            h = h.at[pictures.places].add(pictures.features[layer + 1].astype(h.dtype))
        return h

    def _positions(self, span: Span) -> np.ndarray:
        """[3, length]. A picture's tokens spread over its grid, and take up its longer side."""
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
