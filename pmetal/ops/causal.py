"""Causal attention over many queries at once, for prefill and for training."""

import functools

import mlx.core as mx

from pmetal.ops import cpu
from pmetal.ops.graph import primitives_of
from pmetal.ops.scoring import Scoring

TILE = 256  # queries; enough to fill a GPU, and few enough to skip most of the masked half


def causal_attention(q: mx.array, k: mx.array, v: mx.array, scoring: Scoring) -> mx.array:
    """Takes [batch, heads, length, head size]. The queries are the last positions of the keys.

    MLX's fused kernels skip the scores that the mask hides. Its unfused path computes and keeps
    them all, so there the queries are split into tiles, each with only the keys that it can attend
    to.
    """
    queries, keys = q.shape[2], k.shape[2]
    if queries > TILE and is_fused(queries, keys, q.shape[3], q.dtype.size, scoring):
        return _attend(q, k, v, scoring)
    tiles = mx.split(q, list(range(TILE, queries, TILE)), axis=2) if queries > TILE else [q]
    mixed = [
        _attend(tile, k[:, :, seen], v[:, :, seen], scoring)
        for tile, (_, seen) in zip(tiles, _tiles(queries, keys, scoring.window), strict=True)
    ]
    return mx.concatenate(mixed, axis=2)


def unfused_scores(queries: int, keys: int, window: int | None = None) -> int:
    """Returns the scores that the tiled path computes for one head of one sequence."""
    return sum(count * (seen.stop - seen.start) for count, seen in _tiles(queries, keys, window))


def is_fused(queries: int, keys: int, head_size: int, width: int, scoring: Scoring) -> bool:
    """Says whether both passes are fused. A sliding window's mask array rules that out."""
    is_causal = scoring.is_plain and keys <= (scoring.window or keys)
    return is_causal and has_fused_backward(queries, keys, head_size, width)


@functools.lru_cache(maxsize=1024)
def has_fused_backward(queries: int, keys: int, head_size: int, width: int) -> bool:
    """Whether MLX fuses attention with a gradient, and without. `width` is the type's bytes.

    Its choice depends on the device, the shapes and its version.
    """
    dtype = mx.bfloat16 if width == 2 else mx.float32
    kv = mx.zeros((1, 1, keys | 1, head_size), dtype)  # odd, since real lengths are not aligned
    q = mx.zeros((1, 2, queries | 1, head_size), dtype)
    gradient = mx.grad(lambda q: _in_mlx(q, kv, kv, Scoring(1.0)).sum())(q)
    plain = primitives_of([_in_mlx(q, kv, kv, Scoring(1.0))])
    backward = primitives_of([gradient])
    return "ScaledDotProductAttention" in plain and "ScaledDotProductAttentionVJP" in backward


def _tiles(queries: int, keys: int, window: int | None) -> list[tuple[int, slice]]:
    """Returns each tile's number of queries, and the slice of keys that they attend to."""
    tiles = []
    for first in range(keys - queries, keys, TILE):
        end = min(first + TILE, keys)
        tiles.append((end - first, slice(max(0, first + 1 - (window or keys)), end)))
    return tiles


def _attend(q: mx.array, k: mx.array, v: mx.array, scoring: Scoring) -> mx.array:
    """MLX has no cap, and on Metal it cannot differentiate attention with sinks."""
    in_mlx = scoring.is_plain and not cpu.takes(q, k, v)
    return (_in_mlx if in_mlx else _by_products)(q, k, v, scoring)


def _in_mlx(q: mx.array, k: mx.array, v: mx.array, scoring: Scoring) -> mx.array:
    queries, keys, window = q.shape[2], k.shape[2], scoring.window
    mask = _visible(queries, keys, window) if window and keys > window else "causal"
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scoring.scale, mask=mask)


def _by_products(q: mx.array, k: mx.array, v: mx.array, scoring: Scoring) -> mx.array:
    """The query heads that share a KV head are the rows of one matrix product."""
    (batch, kv_heads, keys, size), queries, window = k.shape, q.shape[2], scoring.window
    scores = (q * scoring.scale).reshape(batch, kv_heads, -1, size) @ k.swapaxes(2, 3)
    visible = _visible(queries, keys if window and keys > window else queries, window)
    weights = scoring.weights(mx.unflatten(scores, 2, (-1, queries)), visible)
    return (weights.flatten(2, 3) @ v).reshape(*q.shape[:3], -1)


def _visible(queries: int, keys: int, window: int | None) -> mx.array:
    positions, seen = mx.arange(keys - queries, keys)[:, None], mx.arange(keys)
    return (seen <= positions) & (seen > positions - window) if window else seen <= positions
