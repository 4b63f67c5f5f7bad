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

from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.engine.sliding_window import completion_positions, first_kept, prompt_positions
from pmetal.models.layout import AttentionLayer
from pmetal.models.prefill import KVByLayer
from pmetal.ops.attention import MOST_SEGMENTS, PAGE, paged_attention
from pmetal.ops.kv_format import KVFormat
from pmetal.ops.scoring import Scoring

# A new pool has room for this many tokens of each completion. Most stop well before their limit.
_TYPICAL_TOKENS = 512
_NARROWEST_TABLE = 64  # pages; each width of the page table needs its own traces

Pools = dict[int, list[mx.array]]  # by layer: each segment's records


class PagedPass(NamedTuple):
    """The arrays of one pass's attention. A compiled pass takes them all as inputs."""

    pools: Pools
    table: mx.array  # as `paged_attention` takes it
    targets: list[mx.array]  # for each segment, where each row's record goes

    @property
    def shape(self) -> tuple[int, ...]:
        return *map(len, next(iter(self.pools.values()))), self.table.shape[1]


class PagedCache:
    """Stores KV in pages of `PAGE` tokens. A prompt's sequences share its pages.

    A segment's first page belongs to nobody. Rows that have nothing for that segment write there.
    """

    def __init__(self, layers: list[AttentionLayer], stored: KVFormat) -> None:
        self.layers, self.format = layers, stored
        self._kv_heads, self._window = layers[0].kv_heads, layers[0].scoring.window
        self.pools: Pools = {layer.index: [] for layer in layers if layer.has_kv}
        self._pages: dict[Prefix | Sequence, list[int]] = {}
        self._dropped: dict[Prefix | Sequence, int] = {}  # positions that have left the window
        self._free: list[int] = []
        self._sizes: list[int] = []  # each segment's pages
        self._typical = self._most = 0  # pages that the running sequences may need
        self._last_size = 0

    @property
    def arrays(self) -> list[mx.array]:
        return [segment for segments in self.pools.values() for segment in segments]

    def expect(self, seqs: Collection[Sequence]) -> None:
        """Notes which sequences are running, for the size of the next segment."""
        prompts = sum(_pages_for(self._kept(prefix)) for prefix in {seq.prefix for seq in seqs})
        limits = [completion_positions(seq.request.max_tokens, self._window) for seq in seqs]
        self._most = prompts + sum(map(_pages_for, limits))
        self._typical = prompts + sum(_pages_for(min(n, _TYPICAL_TOKENS)) for n in limits)

    def add_prompts(self, prompts: Mapping[Prefix, KVByLayer]) -> None:
        for prefix, past in prompts.items():
            self._extend(prefix, self._kept(prefix))
            targets = self._targets(self._places(prefix, self._kept(prefix)))
            for layer, segments in self.pools.items():
                _write(segments, targets, self.format.pack(*past[layer]))

    def begin_pass(self, inputs: list[DecodeInput], rows: int) -> PagedPass:
        """Takes pages for the inputs' tokens. Rows beyond those tokens are padding."""
        starts = [item.start - self._slide(item) for item in inputs]
        for item, start in zip(inputs, starts, strict=True):
            self._extend(item.seq, start + item.count)
        pages = [self._pages[item.seq.prefix] + self._pages[item.seq] for item in inputs]
        width = _NARROWEST_TABLE
        while width < max(map(len, pages)):
            width *= 4
        table, places = np.zeros((rows, 2 + width), np.int32), np.zeros(rows, np.int32)
        table[:, :2], row = 1, 0
        for item, start, used in zip(inputs, starts, pages, strict=True):
            for at in range(start, start + item.count):
                table[row, : 2 + len(used)] = self._kept(item.seq.prefix), at + 1, *used
                places[row] = self._pages[item.seq][at // PAGE] * PAGE + at % PAGE
                row += 1
        return PagedPass(self.pools, mx.array(table), self._targets(places))

    def attend(
        self,
        paged: PagedPass,
        layer: AttentionLayer,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        scoring: Scoring,
    ) -> mx.array:
        """Writes a layer's new keys and values into `paged.pools`, and then attends."""
        if layer.has_kv:
            _write(paged.pools[layer.index], paged.targets, self.format.pack(k, v))
        return paged_attention(q, paged.pools[layer.source], paged.table, self.format, scoring)

    def read(self, seq: Sequence, count: int) -> KVByLayer:
        """Returns a copy of the KV of the sequence's prompt, and of its first `count` tokens."""
        prompt = self._places(seq.prefix, self._kept(seq.prefix))
        own = self._places(seq, count - self._dropped.get(seq, 0))
        targets = self._targets(np.concatenate([prompt, own])[-(self._window or 0) :])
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
        self._dropped.pop(owner, None)
        if self._sizes and not self._pages:
            self._last_size = len(self._free)
            self.pools, self._free, self._sizes = {layer: [] for layer in self.pools}, [], []

    def _kept(self, prefix: Prefix) -> int:
        return prompt_positions(prefix.length, self._window)

    def _slide(self, item: DecodeInput) -> int:
        """Frees the pages that have left the window. Returns the positions dropped in all."""
        dropped = self._dropped.get(item.seq, 0)
        if (first := first_kept(item, self._window)) <= dropped:
            return dropped
        pages, count = self._pages.setdefault(item.seq, []), (first - dropped) // PAGE
        self._free += pages[:count]
        del pages[:count]
        self._dropped[item.seq] = first
        return first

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
