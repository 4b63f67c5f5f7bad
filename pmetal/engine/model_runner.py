"""Runs the model's prefill and decode passes, and owns their KV cache."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from pmetal.engine.compiled import CompiledPass, padded_rows
from pmetal.engine.paged_cache import PagedCache
from pmetal.engine.prefix_cache import KVByLayer, PrefixCache
from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.engine.slot_cache import SlotCache
from pmetal.models.packed import PackedModel, RunRecurrent, Span
from pmetal.ops import attention, device, dispatch
from pmetal.ops.causal import causal_attention
from pmetal.ops.kv_format import KVFormat
from pmetal.records import Prompt


@dataclass
class _PrefillState:
    """What has been computed so far for one prompt."""

    length: int = 0
    past: KVByLayer = field(default_factory=dict)  # unquantised; emptied after prefill
    states: dict[int, ArraysCache] = field(default_factory=dict)  # of recurrent layers
    logits: mx.array | None = None  # [vocab], for the first token


class ModelRunner:
    """Runs batched forward passes in which the sequences of one prompt share that prompt's KV.

    With the attention kernel, the KV cache is paged, and decode passes are compiled and stack their
    projections. Without it, as on a CPU, each prompt and sequence has a contiguous slot.
    """

    def __init__(
        self, network: PackedModel, kv_bits: int | None, prefix_cache_bytes: float = 0
    ) -> None:
        self.network = network
        self.can_roll_back = not any(network.recurrent)
        paged = _paged_cache(network, kv_bits) if device.on_gpu() else None
        self.cache = paged or SlotCache(kv_bits)
        self.compiled = CompiledPass(network, paged, self._recur) if paged else None
        self._readers: list[mx.array] = []  # launched arrays that were computed from the cache
        self._prefilled: dict[Prefix, _PrefillState] = {}
        self._prefix_cache = PrefixCache(prefix_cache_bytes)
        self._states: dict[int, ArraysCache] = {}  # of recurrent layers
        self._state_seqs: list[Sequence] = []  # the sequence of each row of those states

    @property
    def arrays(self) -> list[mx.array]:
        """The state that outlives a pass. Evaluate it after each, or the lazy graph grows."""
        states = [self._states, *(prefilled.states for prefilled in self._prefilled.values())]
        recurrent = [x for by_layer in states for state in by_layer.values() for x in state.cache]
        return self.cache.arrays + recurrent

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    @property
    def traces(self) -> int:
        """How many decode passes `mx.compile` has traced."""
        return self.compiled.traces if self.compiled else 0

    def expect(self, seqs: Collection[Sequence]) -> None:
        """Takes the running sequences whenever some join, so that the cache can size itself."""
        self.cache.expect(seqs)

    def rows(self, tokens: int) -> int:
        """Returns the rows that a decode pass computes for this many tokens, with its padding."""
        return padded_rows(tokens) if self.compiled and self.compiled.is_compiled else tokens

    def begin(self, prefix: Prefix) -> int:
        """Returns how many prompt tokens are already computed, or found in the prefix cache."""
        if self.compiled and not self._prefilled:  # the model may have changed while nothing ran
            self.network.projections.refresh()
            self.compiled.refresh()
        if prefix not in self._prefilled:
            self._prefilled[prefix] = _PrefillState(
                *self._prefix_cache.find(prefix.prompt.ids[:-1], prefix.prompt.images)
            )
        return self._prefilled[prefix].length

    def prefill(self, chunks: list[tuple[Prefix, int]]) -> None:
        """Prefills the next `count` tokens of each `(prefix, count)`, in one forward pass."""
        entries = [self._prefilled[prefix] for prefix, _ in chunks]
        spans = [Span(p.prompt, e.length, n) for (p, n), e in zip(chunks, entries, strict=True)]
        ids = [token for s in spans for token in s.prompt.ids[s.start : s.start + s.length]]
        layout = _Prefill(spans, entries)
        hidden = self.network.hidden(mx.array(ids), layout, mx.array(layout.ends) - 1)

        for entry, span in zip(entries, spans, strict=True):
            entry.length += span.length
        whole = [n for n, (prefix, _) in enumerate(chunks) if entries[n].length == prefix.length]
        if whole:
            self.cache.add_prompts({chunks[n][0]: entries[n].past for n in whole})
            for n, logits in zip(whole, self.network.head(hidden[mx.array(whole)]), strict=True):
                entries[n].past, entries[n].logits = {}, logits
        self._wait_for_readers()
        mx.eval(self.arrays, [(entry.past, entry.logits) for entry in entries])

    def first_logits(self, prefix: Prefix) -> mx.array:
        logits = self._prefilled[prefix].logits
        assert logits is not None
        return logits

    def decode(self, inputs: list[DecodeInput], ids: mx.array) -> mx.array:
        """Launches a pass on the inputs' tokens, concatenated in `ids`. Returns lazy logits."""
        self._gather_states([item.seq for item in inputs])
        spans = [Span(x.seq.prefix.prompt, x.seq.prefix.length + x.start, x.count) for x in inputs]
        tokens, rows = len(ids), self.rows(len(ids))
        if rows > tokens:
            spans.append(Span(spans[-1].prompt, spans[-1].start, rows - tokens))
            ids = ids[mx.array(np.arange(rows, dtype=np.int32) % tokens)]
        embedded = self.network.embed(ids, spans)
        if isinstance(self.cache, SlotCache):
            hidden = self.network.decode(embedded, self.cache.attention(inputs), self._recur)
        else:
            assert self.compiled
            hidden = self.compiled(embedded, self.cache.begin_pass(inputs, rows))
        self._wait_for_readers()  # meanwhile the last pass's head keeps the device busy
        mx.async_eval(hidden, self.arrays)
        self._readers = [hidden]
        return self.network.head(hidden[:tokens])

    def release(self, seq: Sequence) -> None:
        """Frees a finished sequence's KV, after adding it to the prefix cache if requested."""
        if seq.request.cache_prefix and seq.ids and self.can_roll_back:
            past, prompt = self.cache.read(seq), seq.prefix.prompt
            self._prefix_cache.add(prompt.ids + tuple(seq.ids[:-1]), prompt.images, past)
            self._readers += [x for kv in past.values() for x in kv]
        self.cache.release(seq)
        if not seq.prefix.seqs:
            self.cache.release(seq.prefix)
            self._prefilled.pop(seq.prefix, None)
        if not self._prefilled:
            self._states, self._state_seqs, self._readers = {}, [], []

    def reset_prefix_cache(self) -> None:
        self._prefix_cache.clear()

    def _wait_for_readers(self) -> None:
        """MLX copies the cache to write to it, unless every launch that reads it has finished."""
        mx.eval(self._readers)
        self._readers = []

    def _recur(self, layer: int, run: RunRecurrent) -> mx.array:
        return run(lambda x: x[:, None], self._states[layer])[:, 0]

    def _gather_states(self, seqs: list[Sequence]) -> None:
        """Rebuilds the recurrent layers' batched states for the sequences that are running.

        Continuing sequences keep their order. New ones come last, and start from their prompt's
        state.
        """
        if self.can_roll_back or seqs == self._state_seqs:
            return
        staying = [self._state_seqs.index(seq) for seq in seqs if seq in self._state_seqs]
        joining = [self._prefilled[seq.prefix].states for seq in seqs[len(staying) :]]
        for layer in self._prefilled[seqs[0].prefix].states:
            parts = [states[layer].cache for states in joining]
            if staying:
                parts.insert(0, [x[mx.array(staying)] for x in self._states[layer].cache])
            state = self._states[layer] = ArraysCache(2)
            state.cache = [mx.concatenate(list(x)) for x in zip(*parts, strict=True)]
        self._state_seqs = seqs


def _paged_cache(network: PackedModel, kv_bits: int | None) -> PagedCache | None:
    """Returns a paged cache if the kernel takes this model's attention. It evaluates no pass."""
    kinds = {}

    def attend(layer: int, q: mx.array, k: mx.array, v: mx.array, *_: object) -> mx.array:
        kinds[layer] = q.shape[1], (k.shape[1:], v.shape[1:]), (q.dtype, k.dtype, v.dtype)
        return q

    embedded = network.embed(mx.array([0]), [Span(Prompt((0,), ""), 0, 1)])
    network.decode(embedded, attend, lambda _, run: run(lambda x: x[None], None)[0])
    if len(set(kinds.values())) != 1:
        return None
    heads, shapes, dtypes = next(iter(kinds.values()))
    (kv_heads, size), is_uniform = shapes[0], len(set(shapes)) == len(set(dtypes)) == 1
    stored = KVFormat(dtypes[0], size, kv_bits or 0)
    if not is_uniform:
        dispatch.decline("attention", "queries, keys and values of different types or sizes")
    elif attention.has_kernel(stored, heads // kv_heads):
        return PagedCache(stored, kv_heads, kinds)
    return None


class _Prefill:
    """A prefill pass's layout: each chunk attends to itself and to its prompt's earlier chunks."""

    def __init__(self, spans: list[Span], entries: list[_PrefillState]) -> None:
        self.spans = spans
        self.ends = list(itertools.accumulate(span.length for span in spans))
        self._parts = [
            (slice(end - span.length, end), entry)
            for span, end, entry in zip(spans, self.ends, entries, strict=True)
        ]

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
    ) -> mx.array:
        outputs = []
        for tokens, entry in self._parts:
            kv = [k[tokens], v[tokens]]
            if layer in entry.past:
                kv = [mx.concatenate(list(x)) for x in zip(entry.past[layer], kv, strict=True)]
            entry.past[layer] = kv
            queries, keys, values = (x.swapaxes(0, 1)[None] for x in (q[tokens], *kv))
            outputs.append(causal_attention(queries, keys, values, scale, window)[0].swapaxes(0, 1))
        return mx.concatenate(outputs)

    def recur(self, layer: int, run: RunRecurrent) -> mx.array:
        def through(tokens: slice, entry: _PrefillState) -> mx.array:
            return run(lambda x: x[None, tokens], entry.states.setdefault(layer, ArraysCache(2)))[0]

        return mx.concatenate([through(*part) for part in self._parts])
