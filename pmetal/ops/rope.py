"""Shares the rotary embedding's cosines and sines among the layers of a pass, on a CPU.

There `mx.fast.rope` is some forty primitives, most of which compute those tables again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from pmetal.ops import cpu


class SharedRope:
    """Stands in for `mx.fast.rope` where each row is one token: [tokens, heads, 1, head size]."""

    def __init__(self) -> None:
        self._rope: Any = mx.fast.rope
        self._offset: mx.array | None = None
        # Each entry holds its frequencies too, so that their id is not used again.
        self._tables: dict[tuple[Any, ...], tuple[mx.array, mx.array, mx.array | None]] = {}

    @contextlib.contextmanager
    def replaced(self) -> Iterator[None]:
        self._rope = mx.fast.rope
        mx.fast.rope = self._rotate if cpu.in_use() else self._rope  # type: ignore[assignment]
        try:
            yield
        finally:
            mx.fast.rope = self._rope

    def _rotate(self, x: mx.array, dims: int, *, offset: Any, freqs: Any = None, **how: Any) -> Any:
        is_usual = x.dtype == mx.float32 and x.shape[2:] == (1, dims) and not how["traditional"]
        if not (is_usual and isinstance(offset, mx.array)):
            return self._rope(x, dims, offset=offset, freqs=freqs, **how)
        if offset is not self._offset:
            self._offset, self._tables = offset, {}
        if (key := (dims, id(freqs), *how.items())) not in self._tables:
            unit = mx.broadcast_to(mx.arange(dims) < dims // 2, (len(x), 1, 1, dims))
            turned = self._rope(unit.astype(x.dtype), dims, offset=offset, freqs=freqs, **how)
            cos, sin = mx.split(turned, 2, axis=-1)
            self._tables[key] = mx.concatenate([cos, cos], 2), mx.concatenate([-sin, sin], 2), freqs
        cos, signed_sin, _ = self._tables[key]
        halves = x.reshape(*x.shape[:2], 2, -1)
        return (halves * cos + halves[:, :, ::-1] * signed_sin).reshape(x.shape)
