"""How attention turns its scores into weights."""

import functools
from typing import NamedTuple

import mlx.core as mx

from pmetal.ops.softmax import softmax


class Scoring(NamedTuple):
    """What a layer's attention needs besides its queries, keys and values."""

    scale: float
    window: int | None = None  # a query attends to this many last positions
    cap: float | None = None  # Gemma 2's soft cap on the scaled scores
    sinks: mx.array | None = None  # [heads]: gpt-oss's score of a position whose value is zero

    @property
    def is_plain(self) -> bool:
        """Whether MLX's own attention can compute it, with a gradient, on every device."""
        return self.cap is None and self.sinks is None

    def weights(self, scores: mx.array, visible: mx.array | None) -> mx.array:
        """Takes scaled scores [batch, kv heads, repeats, queries, keys], and `softmax`'s mask."""
        if self.cap:
            scores = soft_cap(scores, self.cap).astype(scores.dtype)
        if self.sinks is None:
            return softmax(scores, visible)
        sinks = self.sinks.astype(scores.dtype).reshape(*scores.shape[1:3], 1, 1)
        sinks = mx.broadcast_to(sinks, (*scores.shape[:-1], 1))
        return softmax(mx.concatenate([sinks, scores], axis=-1), visible)[..., 1:]


@functools.partial(mx.compile, shapeless=True)
def soft_cap(x: mx.array, cap: float) -> mx.array:
    """Returns cap * tanh(x / cap), in float32."""
    return cap * mx.tanh(x.astype(mx.float32) / cap)
