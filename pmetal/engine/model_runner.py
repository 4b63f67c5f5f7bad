"""Runs the model's prefill and decode passes, and owns their KV cache and recurrent states."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from pmetal.engine.compiled import CompiledPass, padded_rows
from pmetal.engine.paged_cache import PagedCache
from pmetal.engine.prefix_cache import PrefixCache
from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.engine.slot_cache import SlotCache
from pmetal.engine.state_cache import StateCache
from pmetal.models.layout import AttentionLayer, Span, by_layer
from pmetal.models.packed import PackedModel
from pmetal.models.prefill import Past, Prefill
from pmetal.ops import attention, device, dispatch
from pmetal.ops.kv_format import KVFormat


@dataclass
class _PrefillState:
    """What has been computed so far for one prompt."""

    past: Past  # unquantised; its arrays move to the caches once it is whole
    logits: mx.array | None = None  # [vocab], for the first token


class ModelRunner:
    """Runs batched forward passes in which the sequences of one prompt share that prompt's KV.

    With the attention kernel, the KV cache is paged, and decode passes are compiled and stack their
    projections. Without it, as on a CPU, each prompt and sequence has a contiguous slot. Layers
    that differ in their window or their heads have separate caches.
    """

    def __init__(
        self, network: PackedModel, kv_bits: int | None, prefix_cache_bytes: float = 0
    ) -> None:
        self.network = network
        self.is_recurrent = bool(network.structure.recurrent)
        kinds = _by_kind(network.structure.attention)
        paged = _paged_caches(kinds, kv_bits) if device.on_gpu() else None
        self.compiled = None if paged is None else CompiledPass(network, paged)
        self._slots = [] if self.compiled else [SlotCache(layers, kv_bits) for layers in kinds]
        self.caches: list[PagedCache | SlotCache] = [*(paged or ()), *self._slots]
        self._states = StateCache(network.structure.recurrent)
        self._readers: list[mx.array] = []  # launched arrays that were computed from the cache
        self._prefilled: dict[Prefix, _PrefillState] = {}
        self._prefix_cache = PrefixCache(prefix_cache_bytes)

    @property
    def arrays(self) -> list[mx.array]:
        """The state that outlives a pass. Evaluate it after each, or the lazy graph grows."""
        return [x for cache in self.caches for x in cache.arrays] + self._states.arrays

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    @property
    def traces(self) -> int:
        """How many decode passes `mx.compile` has traced."""
        return self.compiled.traces if self.compiled else 0

    def expect(self, seqs: Collection[Sequence]) -> None:
        """Takes the running sequences whenever some join, so that the cache can size itself."""
        for cache in self.caches:
            cache.expect(seqs)

    def rows(self, tokens: int) -> int:
        """Returns the rows that a decode pass computes for this many tokens, with its padding."""
        return padded_rows(tokens) if self.compiled and self.compiled.is_compiled else tokens

    def begin(self, prefix: Prefix) -> int:
        """Returns how many prompt tokens are already computed, or found in the prefix cache."""
        if self.compiled and not self._prefilled:  # the model may have changed while nothing ran
            self.network.projections.refresh()
            self.compiled.refresh()
        if prefix not in self._prefilled:
            past = self._prefix_cache.find(prefix.prompt.ids[:-1], prefix.prompt.images)
            self._prefilled[prefix] = _PrefillState(past)
        return self._prefilled[prefix].past.length

    def prefill(self, chunks: list[tuple[Prefix, int]]) -> None:
        """Prefills the next `count` tokens of each `(prefix, count)`, in one forward pass."""
        entries = [self._prefilled[prefix] for prefix, _ in chunks]
        pasts = [entry.past for entry in entries]
        spans = [Span(p.prompt, x.length, n) for (p, n), x in zip(chunks, pasts, strict=True)]
        ids = [token for s in spans for token in s.prompt.ids[s.start : s.start + s.length]]
        last = mx.array(np.cumsum([count for _, count in chunks], dtype=np.int32) - 1)
        hidden = self.network.hidden(mx.array(ids), Prefill(spans, pasts), last)

        if whole := [n for n, (p, _) in enumerate(chunks) if pasts[n].length == p.length]:
            for cache in self.caches:
                cache.add_prompts({chunks[n][0]: pasts[n].kv for n in whole})
            for n, logits in zip(whole, self.network.head(hidden[mx.array(whole)]), strict=True):
                self._states.add_prompt(chunks[n][0], pasts[n].states)
                pasts[n].kv, pasts[n].states, entries[n].logits = {}, {}, logits
        self._wait_for_readers()
        mx.eval(self.arrays, [(entry.past.arrays, entry.logits) for entry in entries])

    def first_logits(self, prefix: Prefix) -> mx.array:
        logits = self._prefilled[prefix].logits
        assert logits is not None
        return logits

    def decode(self, inputs: list[DecodeInput], ids: mx.array, is_draft: bool = False) -> mx.array:
        """Launches a pass on the inputs' tokens, concatenated in `ids`. Returns lazy logits.

        A sequence's next pass may start at any of these tokens but its first. If this one
        `is_draft`, it may start at the first too.
        """
        spans = [Span(x.seq.prefix.prompt, x.seq.prefix.length + x.start, x.count) for x in inputs]
        tokens, rows = len(ids), self.rows(len(ids))
        if rows > tokens:
            spans.append(Span(spans[-1].prompt, spans[-1].start, rows - tokens))
            ids = ids[mx.array(np.arange(rows, dtype=np.int32) % tokens)]
        given = self.network.inputs(ids, spans)
        states = self._states.begin_pass(inputs, self.rows(len(inputs)), rows, is_draft)
        if self.compiled:
            hidden = self.compiled(given, inputs, states)
        else:
            attend = by_layer((cache.layers, cache.attention(inputs)) for cache in self._slots)
            hidden = self.network.decode(given, attend, states.recur)
        self._wait_for_readers()  # meanwhile the last pass's head keeps the device busy
        mx.async_eval(hidden, self.arrays)
        self._readers = [hidden]
        return self.network.head(hidden[:tokens])

    def release(self, seq: Sequence) -> None:
        """Frees a finished sequence's KV, after adding it to the prefix cache if requested."""
        if seq.request.cache_prefix and seq.ids and self._prefix_cache.limit:
            count, states = self._states.read(seq) if self.is_recurrent else (len(seq.ids) - 1, {})
            kv = {n: x for cache in self.caches for n, x in cache.read(seq, count).items()}
            past, prompt = Past(seq.prefix.length + count, kv, states), seq.prefix.prompt
            self._prefix_cache.add(prompt.ids + tuple(seq.ids[:count]), prompt.images, past)
            self._readers += past.arrays
        for owner in (seq,) if seq.prefix.seqs else (seq, seq.prefix):
            self._states.release(owner)
            for cache in self.caches:
                cache.release(owner)
        if not seq.prefix.seqs:
            self._prefilled.pop(seq.prefix, None)
        if not self._prefilled:
            self._readers = []

    def reset_prefix_cache(self) -> None:
        self._prefix_cache.clear()

    def _wait_for_readers(self) -> None:
        """MLX copies the cache to write to it, unless every launch that reads it has finished."""
        mx.eval(self._readers)
        self._readers = []


def _by_kind(layers: list[AttentionLayer]) -> list[list[AttentionLayer]]:
    """Groups the layers that can share a cache's bookkeeping."""
    kinds = defaultdict(list)
    for layer in layers:
        kinds[layer.scoring.window, layer.kv_heads, layer.key_size, layer.dtypes].append(layer)
    return list(kinds.values())


def _paged_caches(
    kinds: list[list[AttentionLayer]], kv_bits: int | None
) -> list[PagedCache] | None:
    """Returns None unless the kernel takes every layer's attention."""
    caches = []
    for layers in kinds:
        if any(len(x.dtypes) > 1 or x.key_size != x.value_size for x in layers):
            dispatch.decline("attention", "queries, keys and values of different types or sizes")
            return None
        stored = KVFormat(next(iter(layers[0].dtypes)), layers[0].key_size, kv_bits or 0)
        if not all(attention.has_kernel(stored, x.heads // x.kv_heads, x.scoring) for x in layers):
            return None
        caches.append(PagedCache(layers, stored))
    return caches
