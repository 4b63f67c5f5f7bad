"""Estimates the bytes that each phase of a run needs. `benchmarks/memory.py` checks the factors.

MLX allocates memory as it queues work, up to a hundred operations ahead of the device. So a phase
holds several copies of its largest temporary array, although it never needs more than two or three.
On a CPU the NumPy calls evaluate an adapter's training pass in turn, so there it holds fewer.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

from pmetal.engine.scheduler import Budget, kv_bytes
from pmetal.memory.shape import AttentionShape, BlockShape, ModelShape
from pmetal.models.head import LOGIT_ROWS
from pmetal.ops import device, gated_delta
from pmetal.ops.attention import PAGE
from pmetal.ops.causal import TILE, is_fused, unfused_scores

_FUSED_QUERIES = 1024  # the queries whose scores a fused backward pass is assumed to hold
# The most copies of a chunk of logits, and of all a micro-batch's logits.
_LOGIT_COPIES, _LOGIT_COPIES_IN_TURN = (10, 5), (4, 2)


@dataclass(frozen=True)
class BatchShape:
    """Upper bounds on the sequences that are sampled or trained on together."""

    prompt_tokens: int
    completion_tokens: int
    group_size: int
    groups: int  # the number of groups that are sampled together


@dataclass(frozen=True)
class UpdateCost:
    """Estimates the memory of training, in bytes."""

    model: ModelShape
    batch: BatchShape
    trained: int  # the number of trainable parameters
    rank: int  # LoRA's rank; 0 when all weights are trained
    has_dropout: bool
    updates: int  # optimiser updates per step
    recompute: bool | None = None  # gradient checkpointing; None lets the plan choose
    logit_rows: int = LOGIT_ROWS
    teacher: ModelShape | None = None  # which runs forward on each micro-batch

    def state(self) -> int:
        """Counts the adapter, Adam's two moments and, for a 16-bit model, the master weights."""
        master = 4 if self.model.width == 2 else 0
        return (8 + master + (self.model.width if self.rank else 0)) * self.trained

    def optimiser(self) -> int:
        """Counts the gradient, the new state beside the old one, and Adam's temporary arrays."""
        largest = 0 if self.rank else self.model.largest_tensor
        return self._snapshot() + 16 * self.trained + 4 * (self.trained // 2 + 2 * largest)

    def training_pass(self, tokens: int, recompute: bool) -> int:
        """Counts the forward and backward pass of a micro-batch with this many tokens."""
        own = self._own_pass(tokens, recompute, in_kernel=False)
        if device.on_gpu() and self.model.is_packed:  # the delta rule may run either way
            own = max(own, self._own_pass(tokens, recompute, in_kernel=True))
        return max(own, self._teacher_pass(tokens))

    def _own_pass(self, tokens: int, recompute: bool, in_kernel: bool) -> int:
        model, batch = self.model, self.batch
        kept = [self._kept(block, tokens, recompute, in_kernel) for block in model.blocks]
        scores = max((self._scores(x, tokens, is_kept=False) for x in model.attention), default=0)
        working = 0.8 * max(kept) + 2 * scores
        if not recompute:
            stored = sum(kept)
        elif not model.is_packed:  # it recomputes a whole sequence at a time
            one = min(tokens, batch.prompt_tokens + batch.completion_tokens)
            stored = sum(self._kept(block, one, recompute, in_kernel) for block in model.blocks)
        else:
            stored = len(kept) * tokens * model.hidden * model.width
            working = max(kept) + (scores if self._is_in_turn() else working)
        if in_kernel:  # the next call is queued while one runs
            working += 2 * self._stored_states(tokens)
        gradients = 8 * self.trained  # the accumulated gradient and this micro-batch's
        held = self._snapshot() + gradients + stored + self._head(tokens)
        return int(held + max(working, self._chunks(tokens)))

    def _teacher_pass(self, tokens: int) -> int:
        """A pass that keeps nothing for a backward pass needs less than one with checkpointing."""
        if not self.teacher:
            return 0
        frozen = replace(self, model=self.teacher, trained=0, rank=1, teacher=None)
        return self._snapshot() + frozen.training_pass(tokens, recompute=True)

    def _snapshot(self) -> int:
        """Counts the last step's state, which the recorder keeps until this step's last update."""
        return 12 * self.trained if self.updates > 1 else 0

    def _kept(self, block: BlockShape, tokens: int, recompute: bool, in_kernel: bool) -> float:
        """Counts the activations that a block's forward pass saves for its backward pass."""
        model, prompt = self.model, self.batch.prompt_tokens
        seqs, padded = self._padded_shape(tokens)
        positions = tokens if model.is_packed else seqs * prompt + padded
        # The MLP saves three arrays of its inner size with our SwiGLU, and ten with GELU. A block
        # that is recomputed has all of its arrays alive beside their gradients.
        numbers = (3.75 if model.has_gelu else 2 if recompute else 1.5) * block.outputs
        numbers += max(0, block.inputs - 5 * model.hidden)
        each = numbers * model.width + 8 * self.rank * block.linears
        if self.rank and model.widens_adapter:
            each += 3 * block.inputs
        if self.rank and self.has_dropout:
            each += (model.width + 1) * block.inputs  # the input after dropout, and the mask
        kept = positions * each
        if block.delta_heads:
            kept += (prompt + padded) * _delta_rule_bytes(model, in_kernel, *block.delta_heads)
        for layer in block.attention:  # each sequence copies the prompt's KV
            kept += seqs * prompt * layer.kv * model.width + self._scores(layer, tokens, True)
        return kept

    def _scores(self, layer: AttentionShape, tokens: int, is_kept: bool) -> int:
        model, prompt, own = self.model, self.batch.prompt_tokens, self.batch.completion_tokens
        seqs, padded = self._padded_shape(tokens)
        if _fuses_attention(model, layer, own, prompt + own):
            count = 0 if is_kept else min(prompt + padded, seqs * _FUSED_QUERIES) * (prompt + own)
        elif not model.is_packed:
            count = (seqs * prompt + padded) * (prompt + own)
        else:
            count = unfused_scores(prompt, prompt, layer.scoring.window)
            count += padded * unfused_scores(own, prompt + own, layer.scoring.window) // own
        each = model.width + (4 if layer.scoring.cap else 0)  # the cap's input is float32
        return count * layer.heads * (each + model.width * (layer.scoring.sinks is not None))

    def _stored_states(self, tokens: int) -> int:
        """Counts the states that one call of the delta rule's backward kernel stores."""
        states = [math.prod(block.delta_heads) for block in self.model.blocks if block.delta_heads]
        longest = max(self.batch.prompt_tokens, self._padded_shape(tokens)[1])
        return min(4 * max(states, default=0) * longest, gated_delta.MOST_STORED)

    def _padded_shape(self, tokens: int) -> tuple[int, int]:
        """Returns the most completions in a micro-batch, and their most tokens with padding."""
        batch = self.batch
        own = tokens - batch.prompt_tokens
        whole = max(own, batch.group_size * batch.completion_tokens)
        return batch.group_size, min(whole, max(own, 2 * own - batch.completion_tokens))

    def _head(self, tokens: int) -> int:
        model = self.model
        if not model.is_packed:  # it holds all logits, the selected ones, and both gradients
            return 4 * 4 * tokens * model.vocab
        of_weight = 0 if self.rank else 2 * model.width * model.vocab
        return model.hidden * (4 * (6 if self._has_tiled_head() else 3) * tokens + of_weight)

    def _chunks(self, tokens: int) -> float:
        rows = min(tokens, self.batch.groups * self.batch.group_size * self.batch.completion_tokens)
        rows += self.model.hidden * self._has_tiled_head()  # a tile of the weights, in float32
        of_chunk, of_all = _LOGIT_COPIES_IN_TURN if self._is_in_turn() else _LOGIT_COPIES
        return 4 * self.model.vocab * min(of_chunk * self.logit_rows, of_all * rows)

    def _is_in_turn(self) -> bool:
        """Says whether a CPU runs each layer through `adapted_linear` and our SwiGLU."""
        model = self.model
        others = self.has_dropout, model.widens_adapter, model.has_gelu, not model.is_packed
        return bool(self.rank) and not any(others) and not device.on_gpu()

    def _has_tiled_head(self) -> bool:
        return self.model.width == 2 and self.model.is_packed and not self.model.is_quantised


@dataclass(frozen=True)
class RolloutCost:
    """Estimates the memory of sampling, in bytes."""

    models: tuple[ModelShape, ...]  # the policy, and then any draft model
    batch: BatchShape
    kv_bits: int | None
    positions: int  # a sequence's tokens in one pass: 1, plus its draft tokens
    sorts_logits: bool  # for top-k or top-p
    lag: int = 0  # with partial rollouts, the later steps whose sequences share the batch

    def token_bytes(self) -> dict[int | None, float]:
        sizes: Counter[int | None] = Counter()
        for model in self.models:
            sizes.update(model.kv_bytes(self.kv_bits))
        return dict(sizes)

    def seq_bytes(self) -> float:
        policy, batch = self.models[0], self.batch
        logits = 4 * policy.vocab * (8 if self.sorts_logits else 4)
        heads = max((layer.heads for layer in policy.attention), default=0)
        scores = 3 * 4 * heads * (batch.prompt_tokens + batch.completion_tokens)
        each: float = self.positions * (logits + scores + _activations(policy))
        # A recurrent state is held twice, the old beside the new, and each prompt has one.
        copies = 2 + 1 / batch.group_size
        each += copies * sum(model.state_bytes for model in self.models)
        if not policy.is_packed:  # each sequence copies the prompt's KV, in blocks of 256
            each += (batch.prompt_tokens + 256) * sum(policy.kv_bytes().values())
        return each

    def storage(self, seqs: int) -> float:
        """Counts the running sequences as the scheduler does. They may span one extra prompt."""
        batch = self.batch
        prompts = min(seqs, batch.groups, math.ceil(seqs / batch.group_size) + 1)
        if self.lag:  # a long sequence keeps its prompt while the others' slots are refilled
            prompts = min(seqs + 1, batch.groups * (1 + self.lag))
        counts = (prompts, batch.prompt_tokens), (seqs, batch.completion_tokens)
        return kv_bytes(self.token_bytes(), *counts) + seqs * self.seq_bytes()

    def paused(self, seqs: int) -> float:
        """Counts the unfinished sequences that partial rollouts keep through the other phases."""
        return self.storage(seqs) + self._spare_pages(seqs) if self.lag else 0

    def peak(self, seqs: int) -> int:
        policy, prompt = self.models[0], self.batch.prompt_tokens
        chunk = min(Budget.prefill_tokens, prompt * min(seqs, self.batch.groups))
        prefill: float = chunk * _activations(policy)
        prefill += kv_bytes(policy.kv_bytes(), (1, prompt), (chunk, 1))
        unfused = (
            layer.heads * min(prompt, (layer.scoring.window or prompt) + TILE)
            for layer in policy.attention
            if not _fuses_attention(policy, layer, min(chunk, prompt), prompt)
        )
        prefill += 3 * chunk * max(unfused, default=0) * policy.width
        if not policy.is_packed:
            prefill += 3 * chunk * policy.vocab * policy.width
        layers = max(1, sum(layer.has_kv for layer in policy.attention))
        growing = self.storage(seqs) * min(0.25, 4 / layers)  # the layers that a resize is copying
        return int(self.storage(seqs) + max(prefill + self._spare_pages(seqs), growing))

    def _spare_pages(self, seqs: int) -> float:
        """A GPU's cache rounds prompts and completions up to pages, and its pool by a sixteenth."""
        if not device.on_gpu() or not self.models[0].is_packed:
            return 0
        owners = seqs + min(seqs, self.batch.groups * (1 + self.lag))
        return (owners + 1) * PAGE * sum(self.token_bytes().values()) + self.storage(seqs) / 16


def _activations(model: ModelShape) -> int:
    """Counts one token's activations in a pass that saves nothing for a backward pass."""
    return max(4 * 4 * block.outputs for block in model.blocks)


def _fuses_attention(model: ModelShape, layer: AttentionShape, queries: int, keys: int) -> bool:
    return model.is_packed and is_fused(queries, keys, layer.head_size, model.width, layer.scoring)


def _delta_rule_bytes(
    model: ModelShape, in_kernel: bool, heads: int, value_size: int, key_size: int
) -> float:
    """What the delta rule keeps of each token for its backward pass, all in float32."""
    state = value_size * key_size
    if not model.is_packed:  # mlx-lm trains it a token at a time
        return 4 * heads * 2.25 * state
    if in_kernel:  # its inputs and outputs, and their gradients
        return 4 * heads * 4 * (value_size + key_size)
    in_chunks = state / gated_delta.CHUNK + 8 * (value_size + key_size) + 8 * gated_delta.CHUNK
    return 4 * heads * in_chunks
