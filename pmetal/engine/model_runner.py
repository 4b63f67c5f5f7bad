"""Runs the model's prefill and decode passes, and owns their KV caches."""

import itertools
from dataclasses import dataclass, field

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from pmetal.engine.kv_cache import KVCache
from pmetal.engine.prefix_cache import KVByLayer, PrefixCache
from pmetal.engine.sequence import DecodeInput, Prefix, Sequence
from pmetal.models.packed import PackedModel, RunRecurrent, Span
from pmetal.ops.attention import SlotTable, decode_attention
from pmetal.ops.causal import causal_attention

_GROWTH = 64  # the positions that a new sequence's slot starts with


@dataclass
class _PrefillState:
    """What has been computed so far for one prompt."""

    length: int = 0
    past: KVByLayer = field(default_factory=dict)  # unquantised; emptied after prefill
    states: dict[int, ArraysCache] = field(default_factory=dict)  # of recurrent layers
    logits: mx.array | None = None  # [vocab], for the first token


class ModelRunner:
    """Runs batched forward passes in which the sequences of one prompt share that prompt's KV.

    There are two KV caches: `_prefixes` has a slot for each prompt, and `_suffixes` has a slot for
    each sequence's completion.
    """

    def __init__(
        self, network: PackedModel, kv_bits: int | None, prefix_cache_bytes: float = 0
    ) -> None:
        self.network = network
        self.can_roll_back = not any(network.recurrent)
        self._prefixes, self._suffixes = KVCache(kv_bits), KVCache(kv_bits)
        self._prefilled: dict[Prefix, _PrefillState] = {}
        self._prefix_cache = PrefixCache(prefix_cache_bytes)
        self._states: dict[int, ArraysCache] = {}  # of recurrent layers
        self._state_seqs: list[Sequence] = []  # the sequence of each row of those states

    @property
    def arrays(self) -> list[mx.array]:
        """The state that outlives a pass. Evaluate it after each, or the lazy graph grows."""
        states = [self._states, *(prefilled.states for prefilled in self._prefilled.values())]
        recurrent = [x for by_layer in states for state in by_layer.values() for x in state.cache]
        return self._prefixes.arrays + self._suffixes.arrays + recurrent

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)

    def begin(self, prefix: Prefix) -> int:
        """Returns how many prompt tokens are already computed, or found in the prefix cache."""
        if prefix not in self._prefilled:
            self._prefilled[prefix] = _PrefillState(
                *self._prefix_cache.find(prefix.prompt.ids[:-1])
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
            self._suffixes.fit()
            self._prefixes.reserve({chunks[n][0]: entries[n].length for n in whole})
            for n, logits in zip(whole, self.network.head(hidden[mx.array(whole)]), strict=True):
                self._store(chunks[n][0], logits)
        mx.eval(self.arrays, [(entry.past, entry.logits) for entry in entries])

    def first_logits(self, prefix: Prefix) -> mx.array:
        logits = self._prefilled[prefix].logits
        assert logits is not None
        return logits

    def decode(self, inputs: list[DecodeInput], ids: mx.array) -> mx.array:
        """Runs the inputs' tokens, concatenated in `ids`, and returns the logits after each."""
        if any(item.seq not in self._suffixes.slots for item in inputs):
            self._prefixes.fit()  # the scheduler may have reassigned a finished prompt's memory
        self._suffixes.reserve({item.seq: _room(item) for item in inputs})
        self._gather_states([item.seq for item in inputs])
        layout = _Decode(inputs, self._prefixes, self._suffixes, self._states)
        return self.network.head(self.network.hidden(ids, layout))

    def release(self, seq: Sequence) -> None:
        """Frees a finished sequence's KV, after adding it to the prefix cache if requested."""
        if seq.request.cache_prefix and seq.ids and self.can_roll_back:
            self._prefix_cache.add(seq.prefix.prompt.ids + tuple(seq.ids[:-1]), self._past(seq))
        self._suffixes.release(seq)
        if not seq.prefix.seqs:
            self._prefixes.release(seq.prefix)
            self._prefilled.pop(seq.prefix, None)
        if not self._prefilled:
            self._states, self._state_seqs = {}, []

    def reset_prefix_cache(self) -> None:
        self._prefix_cache.clear()

    def _store(self, prefix: Prefix, logits: mx.array) -> None:
        entry = self._prefilled[prefix]
        slots = mx.full(prefix.length, self._prefixes.slots[prefix], mx.int32)
        for layer, (k, v) in entry.past.items():
            self._prefixes.write(layer, slots, mx.arange(prefix.length), k, v)
        entry.past, entry.logits = {}, logits

    def _past(self, seq: Sequence) -> KVByLayer:
        past = {}
        for layer in self._prefixes.layers:
            parts = [self._prefixes.read(layer, seq.prefix, seq.prefix.length)]
            if len(seq.ids) > 1:
                parts.append(self._suffixes.read(layer, seq, len(seq.ids) - 1))
            past[layer] = [mx.contiguous(mx.concatenate(list(x))) for x in zip(*parts, strict=True)]
        return past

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


def _room(item: DecodeInput) -> int:
    """Returns the positions to reserve. They double, so copying costs O(1) for each token."""
    room = _GROWTH
    while room < item.start + item.count:
        room *= 2
    return min(room, item.seq.request.max_tokens)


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


class _Decode:
    """A decode pass's layout: each token attends to its prompt and to its completion so far."""

    def __init__(
        self,
        inputs: list[DecodeInput],
        prefixes: KVCache,
        suffixes: KVCache,
        states: dict[int, ArraysCache],
    ) -> None:
        self.spans = [
            Span(f.seq.prefix.prompt, f.seq.prefix.length + f.start, f.count) for f in inputs
        ]
        self._prefixes, self._suffixes, self._states = prefixes, suffixes, states
        seqs = [item.seq for item in inputs for _ in range(item.count)]
        at = [item.start + offset for item in inputs for offset in range(item.count)]
        self._prompt = SlotTable(
            [prefixes.slots[seq.prefix] for seq in seqs], [seq.prefix.length for seq in seqs]
        )
        self._own = SlotTable(
            [suffixes.slots[seq] for seq in seqs], [position + 1 for position in at]
        )
        self._where = mx.array(self._own.slots), mx.array(at)

    def attend(
        self, layer: int, q: mx.array, k: mx.array, v: mx.array, scale: float, window: int | None
    ) -> mx.array:
        own = self._suffixes.write(layer, *self._where, k, v)
        prompt = self._prefixes.layers[layer]
        return decode_attention(q, prompt, self._prompt, own, self._own, scale, window)

    def recur(self, layer: int, run: RunRecurrent) -> mx.array:
        return run(lambda x: x[:, None], self._states[layer])[:, 0]
