"""Estimates the bytes that each phase of a run needs. `benchmarks/memory.py` checks the factors.

MLX allocates memory as it queues work, up to a hundred operations ahead of the device. So a phase
holds several copies of its largest temporary array, although it never needs more than two or three.
On a CPU the NumPy calls evaluate an adapter's training pass in turn, so there it holds fewer.
"""

import math
from dataclasses import dataclass, replace

from pmetal.engine.scheduler import Budget
from pmetal.memory.shape import BlockShape, ModelShape
from pmetal.models.head import LOGIT_ROWS
from pmetal.ops import device
from pmetal.ops.attention import PAGE
from pmetal.ops.causal import is_fused, unfused_scores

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
        model, batch = self.model, self.batch
        kept = [self._kept(block, tokens, recompute) for block in model.blocks]
        scores = self._scores(tokens, is_kept=False)
        working = 0.8 * max(kept) + 2 * scores
        if not recompute:
            stored = sum(kept)
        elif model.is_unbatched:  # it recomputes a whole sequence at a time
            one = min(tokens, batch.prompt_tokens + batch.completion_tokens)
            stored = sum(self._kept(block, one, recompute) for block in model.blocks)
        else:
            stored = len(kept) * tokens * model.hidden * model.width
            working = max(kept) + (scores if self._is_in_turn() else working)
        gradients = 8 * self.trained  # the accumulated gradient and this micro-batch's
        held = self._snapshot() + gradients + stored + self._head(tokens)
        return max(int(held + max(working, self._chunks(tokens))), self._teacher_pass(tokens))

    def _teacher_pass(self, tokens: int) -> int:
        """A pass that keeps nothing for a backward pass needs less than one with checkpointing."""
        if not self.teacher:
            return 0
        frozen = replace(self, model=self.teacher, trained=0, rank=1, teacher=None)
        return self._snapshot() + frozen.training_pass(tokens, recompute=True)

    def _snapshot(self) -> int:
        """Counts the last step's state, which the recorder keeps until this step's last update."""
        return 12 * self.trained if self.updates > 1 else 0

    def _kept(self, block: BlockShape, tokens: int, recompute: bool) -> float:
        """Counts the activations that a block's forward pass saves for its backward pass."""
        model, prompt = self.model, self.batch.prompt_tokens
        seqs, padded = self._padded_shape(tokens)
        positions = tokens + (seqs - 1) * prompt if model.is_unbatched else tokens
        # The MLP saves three arrays of its inner size with our SwiGLU, and ten with GELU. A block
        # that is recomputed has all of its arrays alive beside their gradients.
        numbers = (3.75 if model.has_gelu else 2 if recompute else 1.5) * block.outputs
        numbers += max(0, block.inputs - 5 * model.hidden)
        each = numbers * model.width + 8 * self.rank * block.linears
        if self.rank and model.widens_adapter:
            each += 3 * block.inputs
        if self.rank and self.has_dropout:
            each += (model.width + 1) * block.inputs  # the input after dropout, and the mask
        if block.state:  # mlx-lm trains the recurrence a token at a time
            return positions * each + 2.25 * 4 * block.state * (prompt + padded)
        prompts = seqs * prompt * block.kv * model.width  # each sequence copies the prompt's KV
        return positions * each + prompts + self._scores(tokens, is_kept=True)

    def _scores(self, tokens: int, is_kept: bool) -> int:
        model, prompt, own = self.model, self.batch.prompt_tokens, self.batch.completion_tokens
        seqs, padded = self._padded_shape(tokens)
        if _fuses_attention(model, own, prompt + own):
            count = 0 if is_kept else min(prompt + padded, seqs * _FUSED_QUERIES) * (prompt + own)
        elif model.is_unbatched:
            count = (seqs * prompt + padded) * (prompt + own)
        else:
            count = unfused_scores(prompt, prompt)
            count += padded * unfused_scores(own, prompt + own) // own
        return count * model.heads * model.width

    def _padded_shape(self, tokens: int) -> tuple[int, int]:
        """Returns the most completions in a micro-batch, and their most tokens with padding."""
        batch = self.batch
        own = tokens - batch.prompt_tokens
        whole = max(own, batch.group_size * batch.completion_tokens)
        return batch.group_size, min(whole, max(own, 2 * own - batch.completion_tokens))

    def _head(self, tokens: int) -> int:
        model = self.model
        if model.is_unbatched:  # it holds all logits, the selected ones, and both gradients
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
        others = self.has_dropout, model.widens_adapter, model.has_gelu, model.is_unbatched
        return bool(self.rank) and not any(others) and not device.on_gpu()

    def _has_tiled_head(self) -> bool:
        return self.model.width == 2 and not (self.model.is_quantised or self.model.is_unbatched)


@dataclass(frozen=True)
class RolloutCost:
    """Estimates the memory of sampling, in bytes."""

    models: tuple[ModelShape, ...]  # the policy, and then any draft model
    batch: BatchShape
    kv_bits: int | None
    positions: int  # a sequence's tokens in one pass: 1, plus its draft tokens
    sorts_logits: bool  # for top-k or top-p
    lag: int = 0  # with partial rollouts, the later steps whose sequences share the batch

    def token_bytes(self) -> float:
        return sum(model.kv_bytes(self.kv_bits) for model in self.models)

    def seq_bytes(self) -> float:
        policy, batch = self.models[0], self.batch
        logits = 4 * policy.vocab * (8 if self.sorts_logits else 4)
        scores = 3 * 4 * policy.heads * (batch.prompt_tokens + batch.completion_tokens)
        each: float = self.positions * (logits + scores + _activations(policy))
        # A recurrent state is held three times: the prompt's, the old one and the new one.
        each += 3 * 4 * sum(block.state for block in policy.blocks)
        if policy.is_unbatched:  # each sequence copies the prompt's KV, in blocks of 256
            each += (batch.prompt_tokens + 256) * policy.kv_bytes()
        return each

    def storage(self, seqs: int) -> float:
        """Counts the running sequences as the scheduler does. They may span one extra prompt."""
        batch = self.batch
        prompts = min(seqs, batch.groups, math.ceil(seqs / batch.group_size) + 1)
        if self.lag:  # a long sequence keeps its prompt while the others' slots are refilled
            prompts = min(seqs + 1, batch.groups * (1 + self.lag))
        tokens = prompts * batch.prompt_tokens + seqs * batch.completion_tokens
        return tokens * self.token_bytes() + seqs * self.seq_bytes()

    def paused(self, seqs: int) -> float:
        """Counts the unfinished sequences that partial rollouts keep through the other phases."""
        return self.storage(seqs) + self._spare_pages(seqs) if self.lag else 0

    def peak(self, seqs: int) -> int:
        policy, prompt = self.models[0], self.batch.prompt_tokens
        chunk = min(Budget.prefill_tokens, prompt * min(seqs, self.batch.groups))
        prefill = chunk * _activations(policy) + (prompt + chunk) * policy.kv_bytes()
        if not _fuses_attention(policy, min(chunk, prompt), prompt):
            prefill += 3 * chunk * prompt * policy.heads * policy.width
        if policy.is_unbatched:
            prefill += 3 * chunk * policy.vocab * policy.width
        layers = max(1, sum(block.kv > 0 for block in policy.blocks))
        growing = self.storage(seqs) * min(0.25, 4 / layers)  # the layers that a resize is copying
        return int(self.storage(seqs) + max(prefill + self._spare_pages(seqs), growing))

    def _spare_pages(self, seqs: int) -> float:
        """A GPU's cache rounds prompts and completions up to pages, and its pool by a sixteenth."""
        if not device.on_gpu() or self.models[0].is_unbatched:
            return 0
        owners = seqs + min(seqs, self.batch.groups * (1 + self.lag))
        return (owners + 1) * PAGE * self.token_bytes() + self.storage(seqs) / 16


def _activations(model: ModelShape) -> int:
    """Counts one token's activations in a pass that saves nothing for a backward pass."""
    return max(4 * 4 * block.outputs for block in model.blocks)


def _fuses_attention(model: ModelShape, queries: int, keys: int) -> bool:
    return not model.is_unbatched and is_fused(
        queries, keys, model.head_size, model.width, model.window
    )
