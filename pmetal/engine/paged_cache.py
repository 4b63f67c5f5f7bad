"""The KV cache for the attention kernel: a pool of pages that prompts and sequences take.

Admitting, extending and releasing a sequence change only lists on the host. If the pages run out,
the pool gains a segment, and the earlier segments stay where they are.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from pmetal.engine.prefix_cache import KVByLayer
from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.ops.attention import MOST_SEGMENTS, PAGE, paged_attention
from pmetal.ops.kv_format import KVFormat

# A new pool has room for this many tokens of each completion. Most stop well before their limit.
_TYPICAL_TOKENS = 512
_NARROWEST_TABLE = 64  # pages; each width of the page table needs its own traces

Pools = dict[int, list[mx.array]]  # by layer: each segment's records


class PagedPass(NamedTuple):
    """The arrays of one pass's attention. A compiled pass takes them all as inputs."""

    pools: Pools
    table: mx.array  # as `paged_attention` takes it
    targets: list[mx.array]  # for each segment, where each row's record goes


class PagedCache:
    """Stores KV in pages of `PAGE` tokens. A prompt's sequences share its pages.

    A segment's first page belongs to nobody. Rows that have nothing for that segment write there.
    """

    def __init__(self, stored: KVFormat, kv_heads: int, layers: Collection[int]) -> None:
        self.format, self._kv_heads = stored, kv_heads
        self.pools: Pools = {layer: [] for layer in layers}
        self._pages: dict[Prefix | Sequence, list[int]] = {}
        self._free: list[int] = []
        self._sizes: list[int] = []  # each segment's pages
        self._typical = self._most = 0  # pages that the running sequences may need
        self._last_size = 0

    @property
    def arrays(self) -> list[mx.array]:
        return [segment for segments in self.pools.values() for segment in segments]

    def expect(self, seqs: Collection[Sequence]) -> None:
        """Notes which sequences are running, for the size of the next segment."""
        prompts = sum(_pages_for(prefix.length) for prefix in {seq.prefix for seq in seqs})
        limits = [seq.request.max_tokens for seq in seqs]
        self._most = prompts + sum(map(_pages_for, limits))
        self._typical = prompts + sum(_pages_for(min(n, _TYPICAL_TOKENS)) for n in limits)

    def add_prompts(self, prompts: Mapping[Prefix, KVByLayer]) -> None:
        for prefix, past in prompts.items():
            self._extend(prefix, prefix.length)
            targets = self._targets(self._places(prefix, prefix.length))
            for layer, (k, v) in past.items():
                _write(self.pools[layer], targets, self.format.pack(k, v))

    def begin_pass(self, inputs: list[DecodeInput], rows: int) -> PagedPass:
        """Takes pages for the inputs' tokens. Rows beyond those tokens are padding."""
        for item in inputs:
            self._extend(item.seq, item.start + item.count)
        pages = [self._pages[item.seq.prefix] + self._pages[item.seq] for item in inputs]
        width = _NARROWEST_TABLE
        while width < max(map(len, pages)):
            width *= 4
        table, places = np.zeros((rows, 2 + width), np.int32), np.zeros(rows, np.int32)
        table[:, :2], row = 1, 0
        for item, used in zip(inputs, pages, strict=True):
            for at in range(item.start, item.start + item.count):
                table[row, : 2 + len(used)] = item.seq.prefix.length, at + 1, *used
                places[row] = self._pages[item.seq][at // PAGE] * PAGE + at % PAGE
                row += 1
        return PagedPass(self.pools, mx.array(table), self._targets(places))

    def attend(
        self,
        paged: PagedPass,
        layer: int,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scale: float,
        window: int | None,
    ) -> mx.array:
        """Writes a layer's new keys and values into `paged.pools`, and then attends."""
        _write(paged.pools[layer], paged.targets, self.format.pack(k, v))
        return paged_attention(q, paged.pools[layer], paged.table, self.format, scale, window)

    def read(self, seq: Sequence) -> KVByLayer:
        """Returns a copy of the KV of the sequence's prompt, and of all its tokens but the last."""
        own = self._places(seq, len(seq.ids) - 1)
        targets = self._targets(np.concatenate([self._places(seq.prefix, seq.prefix.length), own]))
        past = {}
        for layer, segments in self.pools.items():
            records = segments[0][targets[0]]
            for segment, places in zip(segments[1:], targets[1:], strict=True):
                records = mx.where(places[:, None, None, None] > 0, segment[places], records)
            both = self.format.unpack(records).astype(self.format.dtype)
            past[layer] = [both[:, 0], both[:, 1]]
        return past

    def release(self, owner: Prefix | Sequence) -> None:
        self._free += self._pages.pop(owner, [])
        if self._sizes and not self._pages:
            self._last_size = len(self._free)
            self.pools, self._free, self._sizes = {layer: [] for layer in self.pools}, [], []

    def _extend(self, owner: Prefix | Sequence, tokens: int) -> None:
        pages = self._pages.setdefault(owner, [])
        while (missing := _pages_for(tokens) - len(pages)) > 0:
            if len(self._free) < missing:
                self._add_segment(missing)
            pages.append(self._free.pop())

    def _add_segment(self, missing: int) -> None:
        """Starts a pool at the last one's size, or doubles it, within what can be needed."""
        total, usable = sum(self._sizes), len(self._free) + sum(map(len, self._pages.values()))
        wanted = usable or max(self._typical, self._last_size)
        size = _rounded(max(min(wanted, self._most - usable), usable // 16, missing)) + 1
        for segments in self.pools.values():
            segments.append(self.format.empty(size * PAGE, self._kv_heads))
        self._free += reversed(range(total + 1, total + size))
        self._sizes.append(size)
        if len(self._sizes) > MOST_SEGMENTS:  # the only copy; no page's number changes
            self._sizes = [sum(self._sizes)]
            for segments in self.pools.values():
                segments[:] = [mx.concatenate(segments)]
                mx.eval(segments)

    def _places(self, owner: Prefix | Sequence, tokens: int) -> np.ndarray:
        """Returns where an owner's first tokens are, counting through all segments."""
        pages = np.array(self._pages.get(owner, []), np.int32)
        return (pages[:, None] * PAGE + np.arange(PAGE, dtype=np.int32)).ravel()[:tokens]

    def _targets(self, places: np.ndarray) -> list[mx.array]:
        edges = itertools.accumulate((size * PAGE for size in self._sizes), initial=0)
        return [
            mx.array(np.where((start <= places) & (places < end), places - start, 0))
            for start, end in itertools.pairwise(edges)
        ]


def _write(segments: list[mx.array], targets: list[mx.array], records: mx.array) -> None:
    """MLX scatters in place if nothing else holds the buffer, not even a launch that reads it."""
    for segment, places in zip(segments, targets, strict=True):
        segment[places] = records


def _pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


def _rounded(pages: int) -> int:
    """Rounds up by at most a sixteenth, so that steps with similar prompts share their traces."""
    unit = 1 << max(0, pages.bit_length() - 5)
    return math.ceil(pages / unit) * unit
