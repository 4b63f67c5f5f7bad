"""Causal attention over many queries at once, for prefill and for training."""

import functools
import io

import mlx.core as mx

from pmetal.ops import cpu
from pmetal.ops.softmax import softmax

TILE = 256  # queries; enough to fill a GPU, and few enough to skip most of the masked half


def causal_attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
) -> mx.array:
    """Takes [batch, heads, length, head size]. The queries are the last positions of the keys.

    MLX's fused kernels skip the scores that the mask hides. Its unfused path computes and keeps
    them all, so there the queries are split into tiles, each with only the keys that it can attend
    to.
    """
    queries, keys = q.shape[2], k.shape[2]
    if queries <= TILE or is_fused(queries, keys, q.shape[3], q.dtype.size, window):
        return _attend(q, k, v, scale, window)
    tiles = mx.split(q, list(range(TILE, queries, TILE)), axis=2)
    mixed = [
        _attend(tile, k[:, :, seen], v[:, :, seen], scale, window)
        for tile, (_, seen) in zip(tiles, _tiles(queries, keys, window), strict=True)
    ]
    return mx.concatenate(mixed, axis=2)


def unfused_scores(queries: int, keys: int) -> int:
    """Returns the most scores that the tiled path computes for one head of one sequence."""
    return sum(count * seen.stop for count, seen in _tiles(queries, keys, None))


def is_fused(queries: int, keys: int, head_size: int, width: int, window: int | None) -> bool:
    """Says whether the backward pass is fused. A sliding window's mask array rules that out."""
    return keys <= (window or keys) and has_fused_backward(queries, keys, head_size, width)


@functools.lru_cache(maxsize=1024)
def has_fused_backward(queries: int, keys: int, head_size: int, width: int) -> bool:
    """Looks for the fused backward pass in a lazy graph. `width` is the type's size in bytes.

    MLX's choice depends on the device, the shapes and its version, and it has no API that reports
    it.
    """
    dtype = mx.bfloat16 if width == 2 else mx.float32
    kv = mx.zeros((1, 1, keys | 1, head_size), dtype)  # odd, since real lengths are not aligned
    attention = mx.grad(lambda q: _in_mlx(q, kv, kv, 1.0, None).sum())
    graph = io.StringIO()
    mx.export_to_dot(graph, attention(mx.zeros((1, 2, queries | 1, head_size), dtype)))
    return "ScaledDotProductAttentionVJP" in graph.getvalue()


def _tiles(queries: int, keys: int, window: int | None) -> list[tuple[int, slice]]:
    """Returns each tile's number of queries, and the slice of keys that they attend to."""
    tiles = []
    for first in range(keys - queries, keys, TILE):
        end = min(first + TILE, keys)
        tiles.append((end - first, slice(max(0, first + 1 - (window or keys)), end)))
    return tiles


def _attend(q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None) -> mx.array:
    return (_with_numpy_softmax if cpu.takes(q, k, v) else _in_mlx)(q, k, v, scale, window)


def _in_mlx(q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None) -> mx.array:
    queries, keys = q.shape[2], k.shape[2]
    mask = _visible(queries, keys, window) if window and keys > window else "causal"
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)


def _with_numpy_softmax(
    q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
) -> mx.array:
    """The query heads that share a KV head are the rows of one matrix product."""
    (batch, kv_heads, keys, size), queries = k.shape, q.shape[2]
    scores = (q * scale).reshape(batch, kv_heads, -1, size) @ k.swapaxes(2, 3)
    visible = _visible(queries, keys if window and keys > window else queries, window)
    weights = softmax(mx.unflatten(scores, 2, (-1, queries)), visible)
    return (weights.flatten(2, 3) @ v).reshape(*q.shape[:3], -1)


def _visible(queries: int, keys: int, window: int | None) -> mx.array:
    positions, seen = mx.arange(keys - queries, keys)[:, None], mx.arange(keys)
    return (seen <= positions) & (seen > positions - window) if window else seen <= positions
