"""Chooses how many sequences and tokens run at once, so that a workload fits a memory budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from pmetal.engine.scheduler import Budget, kv_bytes
from pmetal.memory.costs import RolloutCost, UpdateCost
from pmetal.memory.shape import ModelShape, VisionShape
from pmetal.models.head import LOGIT_ROWS
from pmetal.models.vision import FEATURE_CACHE_BYTES
from pmetal.ops import device

_PROCESS_BYTES = 130_000_000  # Python and its libraries
_METAL_BYTES = 150_000_000  # an allowance for the driver and its compiled kernels
_TOKENIZER_BYTES = 1000  # for each token of the vocabulary
_PREFIX_CACHE_BYTES = 2**30
_LOGIT_ROWS = (LOGIT_ROWS, 64, 32, 16)  # each halving reads the head's weights twice as often
# The names of a plan's parts are printed as the keys of `memory_plan`, so they keep their spelling.
_PHASES = ("loading", "rollout", "training_pass", "optimiser_step")  # only one runs at a time
_OUTSIDE_MLX = ("process", "reward_model", "buffer_cache")
_PREFIX_CACHE = "history"

# Groups are merged into one micro-batch only up to this many tokens. Beyond that a larger
# micro-batch is no faster, and takes more memory.
MERGE_UP_TO = 1024
# For the same reason a group is split, even if it fits, once it exceeds both this many tokens and
# this many prompt lengths. Repeating its prompt then costs little.
_SPLIT_FROM = 2048
_PROMPT_LENGTHS = 16


@dataclass(frozen=True)
class Workload:
    """Describes what a command will run, and what else it keeps in memory."""

    model: ModelShape
    update: UpdateCost | None = None  # None if nothing is trained
    rollout: RolloutCost | None = None  # None if nothing is sampled
    longest: int | None = None  # the most tokens in a sequence
    adapter_parameters: int = 0  # of a loaded adapter, which stays in float32 as the reference
    copies_weights: bool = False  # for the reference, when all weights are trained
    is_multi_turn: bool = False  # later turns can reuse the KV of earlier ones
    evaluates: bool = False  # on held-out problems, between steps
    reward_model_bytes: int = 0
    teacher_bytes: int = 0
    vision: VisionShape | None = None


@dataclass(frozen=True)
class MemoryPlan:
    """The chosen batch sizes, and the memory that they are estimated to need."""

    budget_bytes: int
    rollout: Budget
    micro_batch_tokens: int
    recompute: bool  # gradient checkpointing
    logit_rows: int  # the positions whose logits are computed together
    num_seqs: int  # how many sequences can run at once, if all reach the length limit
    parts: Mapping[str, int]  # bytes
    longest: int | None = None  # the workload's
    fits: bool = True  # if false, this is the smallest possible plan

    @property
    def peak_bytes(self) -> int:
        return sum(_at_peak(self.parts).values())

    @property
    def largest_phase(self) -> str:
        return _largest_phase(self.parts)

    @property
    def parts_at_peak(self) -> dict[str, int]:
        return _at_peak(self.parts)

    @property
    def array_bytes(self) -> int:
        """The part of the peak that is MLX's arrays, and so is what MLX reports."""
        return self.peak_bytes - sum(self.parts.get(name, 0) for name in _OUTSIDE_MLX)

    @property
    def queue_limit_bytes(self) -> int:
        """MLX's memory limit. Above it, MLX waits for the device after every operation.

        MLX overshoots the limit, so it is set a margin below the budget. The margin must leave room
        for what a phase holds throughout, such as the KV cache, or decoding would wait constantly.
        """
        phase = self.parts.get(self.largest_phase, 0)
        steady = max(int(self.rollout.kv_bytes) if self.num_seqs else 0, 3 * phase // 4)
        margin = min(self.array_bytes // 10, phase - steady)
        return self.budget_bytes - self.peak_bytes + self.array_bytes - margin

    def enforce(self, wire: bool = True) -> None:
        """Sets MLX's memory limits to match the plan."""
        device.prepare(self.peak_bytes, wire, is_tight=self.budget_bytes < 1.25 * self.peak_bytes)
        mx.set_memory_limit(self.queue_limit_bytes)

    def facts(self) -> dict[str, float | bool]:
        """Returns the `memory_plan` that `--dry-run` prints and the log's first line holds."""
        return {
            "budget_gb": self.budget_bytes / 1e9,
            "peak_gb": round(self.peak_bytes / 1e9, 3),
            "rollout_rows": self.num_seqs,
            "micro_batch_tokens": self.micro_batch_tokens,
            "gradient_checkpointing": self.recompute,
            "logit_rows": self.logit_rows,
            **{f"{name}_gb": round(size / 1e9, 3) for name, size in self.parts.items()},
        }


def micro_batch_limit(prompt_tokens: int) -> int:
    """Returns the most tokens in a micro-batch, however much memory there is."""
    return max(_SPLIT_FROM, _PROMPT_LENGTHS * prompt_tokens)


def plan_memory(workload: Workload, budget_bytes: int) -> MemoryPlan:
    """Returns the fastest plan within the budget, or else the smallest, with `fits` false."""
    held = _held_throughout(workload)
    room = budget_bytes - budget_bytes // device.CACHE_SHARE - sum(held.values())
    smallest = _fit(workload, budget_bytes, held, room=0)
    spare = room - smallest.parts.get(smallest.largest_phase, 0)
    if spare < 0:
        return replace(smallest, fits=False)
    held[_PREFIX_CACHE] = min(_prefix_cache_bytes(workload), room // 8, spare)
    return _fit(workload, budget_bytes, held, room - held[_PREFIX_CACHE])


def _fit(workload: Workload, budget_bytes: int, held: dict[str, int], room: int) -> MemoryPlan:
    """Fits each phase into `room` bytes. A phase that cannot fit gets its smallest size."""
    model, update, rollout = workload.model, workload.update, workload.rollout
    phases: dict[str, float] = {"loading": model.loading_bytes}
    budget, seqs, tokens, recompute, logit_rows = Budget(), 0, 0, False, 0
    paused = 0.0
    if rollout:
        most = min(Budget.max_seqs, rollout.batch.groups * rollout.batch.group_size)
        seqs = next((n for n in range(most, 0, -1) if _peak_with(workload, n) <= room), 1)
        paused = rollout.paused(seqs)
        sizes = rollout.storage(seqs), rollout.token_bytes(), rollout.seq_bytes()
        budget = Budget(most, *sizes, Budget.prefill_tokens, held.get(_PREFIX_CACHE, 0))
        phases["rollout"] = rollout.peak(seqs) + paused * workload.evaluates
    if update:
        for logit_rows in _LOGIT_ROWS:  # a smaller chunk of logits is the last resort
            update = replace(update, logit_rows=logit_rows)
            tokens, recompute = _choose_micro_batch(update, int(room - paused))
            phases["training_pass"] = update.training_pass(tokens, recompute) + paused
            if phases["training_pass"] <= room:
                break
        phases["optimiser_step"] = update.optimiser() + paused

    parts = {name: int(size) for name, size in (held | phases).items() if size}
    parts["buffer_cache"] = sum(_at_peak(parts).values()) // (device.CACHE_SHARE - 1)
    return MemoryPlan(
        budget_bytes, budget, tokens, recompute, logit_rows, seqs, parts, workload.longest
    )


def _peak_with(workload: Workload, seqs: int) -> float:
    """The least room in which `seqs` sequences run, and any paused ones outlast the update."""
    rollout, update = workload.rollout, workload.update
    assert rollout
    if not (update and (paused := rollout.paused(seqs))):
        return rollout.peak(seqs)
    update = replace(update, logit_rows=_LOGIT_ROWS[-1])
    smallest = update.training_pass(*_choose_micro_batch(update, room=0))
    sampling = rollout.peak(seqs) + paused * workload.evaluates
    return max(sampling, paused + max(smallest, update.optimiser()))


def _largest_phase(parts: Mapping[str, int]) -> str:
    return max(_PHASES, key=lambda name: parts.get(name, 0))


def _at_peak(parts: Mapping[str, int]) -> dict[str, int]:
    phase = _largest_phase(parts)
    return {name: size for name, size in parts.items() if name == phase or name not in _PHASES}


def _held_throughout(workload: Workload) -> dict[str, int]:
    model, rollout, vision = workload.model, workload.rollout, workload.vision
    process = _PROCESS_BYTES + _METAL_BYTES * device.on_gpu()
    return {
        "process": process + _TOKENIZER_BYTES * model.vocab,
        "weights": model.weight_bytes,
        "adapter": 4 * workload.adapter_parameters,
        "draft_model": sum(draft.weight_bytes for draft in rollout.models[1:]) if rollout else 0,
        "teacher": workload.teacher_bytes,
        "training_state": workload.update.state() if workload.update else 0,
        "reference": model.weight_bytes * workload.copies_weights,
        "reward_model": process + workload.reward_model_bytes if workload.reward_model_bytes else 0,
        "vision": vision.weight_bytes + vision.pass_bytes + FEATURE_CACHE_BYTES if vision else 0,
    }


def _prefix_cache_bytes(workload: Workload) -> int:
    if not (workload.rollout and workload.is_multi_turn):
        return 0
    batch = workload.rollout.batch
    model, length = workload.model, batch.prompt_tokens + batch.completion_tokens
    each = kv_bytes(model.kv_bytes(), (1, length), (0, 0)) + model.state_bytes
    return int(min(batch.groups * batch.group_size * each, _PREFIX_CACHE_BYTES))


def _choose_micro_batch(update: UpdateCost, room: int) -> tuple[int, bool]:
    """Returns the micro-batch size and checkpointing mode that fit with the least computation."""
    batch = update.batch
    prompt, own, group = batch.prompt_tokens, batch.completion_tokens, batch.group_size
    whole = prompt + group * own
    most = max(
        prompt + own, min(whole, micro_batch_limit(prompt)), min(batch.groups * whole, MERGE_UP_TO)
    )
    sizes = [most, *reversed(range(prompt + own, most, own))]
    modes = (False, True) if update.recompute is None else (update.recompute,)

    def cost(choice: tuple[int, bool]) -> float:
        tokens, recompute = choice
        positions = group * own + prompt * math.ceil(group / ((tokens - prompt) // own))
        # A backward pass costs as much as a forward pass, or twice that if all weights are trained.
        return positions * ((2 if update.rank else 3) + recompute)

    def size(choice: tuple[int, bool]) -> int:
        return update.training_pass(*choice)

    choices = [(tokens, recompute) for recompute in modes for tokens in sizes]
    fitting = [choice for choice in choices if size(choice) <= room]
    return min(fitting, key=cost) if fitting else min(choices, key=size)
