"""Causal attention over whole spans, for prefills and training passes."""

import functools
import io

import mlx.core as mx

TILE = 256  # queries; enough to fill a GPU, and few enough to skip most of the masked half


def causal_attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
) -> mx.array:
    """For [rows, heads, length, head size]. The queries are the keys' last positions.

    MLX's fused kernels skip what the mask hides. Without them it computes and keeps every score,
    so there the queries go in tiles, each with only the keys that it can see.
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
    """The most that one head of one row computes."""
    return sum(count * seen.stop for count, seen in _tiles(queries, keys, None))


def is_fused(queries: int, keys: int, head_size: int, width: int, window: int | None) -> bool:
    """Past a window the mask is an array, which Metal's fused backward pass does not take."""
    return keys <= (window or keys) and has_fused_backward(queries, keys, head_size, width)


@functools.lru_cache(maxsize=1024)
def has_fused_backward(queries: int, keys: int, head_size: int, width: int) -> bool:
    """It depends on the device, the shapes and MLX's version, so a lazy graph is asked."""
    dtype = mx.bfloat16 if width == 2 else mx.float32
    kv = mx.zeros((1, 1, keys | 1, head_size), dtype)  # odd, since real lengths are not aligned
    attention = mx.grad(lambda q: _attend(q, kv, kv, 1.0, None).sum())
    graph = io.StringIO()
    mx.export_to_dot(graph, attention(mx.zeros((1, 2, queries | 1, head_size), dtype)))
    return "ScaledDotProductAttentionVJP" in graph.getvalue()


def _tiles(queries: int, keys: int, window: int | None) -> list[tuple[int, slice]]:
    """How many queries each has, and the keys that they see."""
    tiles = []
    for first in range(keys - queries, keys, TILE):
        end = min(first + TILE, keys)
        tiles.append((end - first, slice(max(0, first + 1 - (window or keys)), end)))
    return tiles


def _attend(q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None) -> mx.array:
    mask: str | mx.array = "causal"
    if window and k.shape[2] > window:
        distance = mx.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - mx.arange(k.shape[2])
        mask = (distance >= 0) & (distance < window)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
