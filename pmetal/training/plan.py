"""Decides, before anything is allocated, how much runs at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from pmetal.config.commands import ServeSettings
from pmetal.config.sections import (
    DataSettings,
    EngineSettings,
    GroupSettings,
    ModelSettings,
    ObjectiveSettings,
    RewardSettings,
    SamplingSettings,
    VisionSettings,
    WeightSettings,
)
from pmetal.engine.scheduler import Budget
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.models.adapter_import import read_adapter
from pmetal.models.head import LOGIT_ROWS
from pmetal.models.vision import FEATURE_CACHE_BYTES
from pmetal.ops import device
from pmetal.rewards.model.reward_model import reward_model_bytes
from pmetal.training.footprint import Learning, Sampling, Work
from pmetal.training.microbatch import JOIN_UP_TO, pass_limit
from pmetal.training.sizes import Sizes, Tower

_PROCESS_BYTES = 130_000_000  # Python and its libraries
_METAL_BYTES = 150_000_000  # an allowance for the driver and its compiled kernels
_TOKENIZER_BYTES = 1000  # for each token of the vocabulary
_EVALUATED_ROWS = 32
_HISTORY_BYTES = 2**30
_LOGIT_ROWS = (LOGIT_ROWS, 64, 32, 16)  # each halving reads the head's weights twice as often
_PHASES = ("loading", "rollout", "training_pass", "optimiser_step")  # one at a time
_OUTSIDE_MLX = ("process", "reward_model", "buffer_cache")


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    rollout: Budget
    pass_tokens: int  # the most positions in a training pass
    recompute: bool  # gradient checkpointing
    logit_rows: int  # the positions whose logits are computed together
    rows: int  # that are sampled together when all are as long as they can be
    parts: Mapping[str, int]  # bytes

    @property
    def peak_bytes(self) -> int:
        return _peak(self.parts)

    @property
    def array_bytes(self) -> int:
        """The part of the peak that MLX reports."""
        return self.peak_bytes - sum(self.parts.get(name, 0) for name in _OUTSIDE_MLX)

    @property
    def queue_limit_bytes(self) -> int:
        """Past it, MLX waits for the device after every operation instead of queueing more.

        It overshoots, hence a margin. That must leave room for what a phase holds steadily, such
        as a rollout's KV, or decoding would wait at each of its many small operations.
        """
        phase = _largest_phase(self.parts)
        steady = max(int(self.rollout.kv_bytes) if self.rows else 0, 3 * phase // 4)
        margin = min(self.array_bytes // 10, phase - steady)
        return self.budget_bytes - self.peak_bytes + self.array_bytes - margin

    def enforce(self) -> None:
        device.prepare(self.peak_bytes)
        mx.set_memory_limit(self.queue_limit_bytes)

    def facts(self) -> dict[str, float | bool]:
        """For `--dry-run` and the log's first line."""
        return {
            "budget_gb": self.budget_bytes / 1e9,
            "peak_gb": round(self.peak_bytes / 1e9, 3),
            "rollout_rows": self.rows,
            "micro_batch_tokens": self.pass_tokens,
            "gradient_checkpointing": self.recompute,
            "logit_rows": self.logit_rows,
            **{f"{name}_gb": round(size / 1e9, 3) for name, size in self.parts.items()},
        }


def plan_memory(folder: Path, settings: ModelSettings, work: Work) -> Plan:
    """`settings` are a command's: the plan counts whichever sections they have."""
    budget = int(settings.max_memory * 1e9) if settings.max_memory else device.working_set_bytes()
    is_qlora = getattr(settings, "train_mode", None) == "qlora"
    model = Sizes.read(folder, settings, is_qlora or bool(getattr(settings, "quantise", None)))
    learning, sampling = _learning(model, settings, work), _sampling(model, settings, work)
    held = _held(folder, model, settings, learning, sampling)
    room = budget - budget // device.CACHE_SHARE - sum(held.values())

    leanest = _fit(model, settings, learning, sampling, budget, held, room=0)
    spare = room - _largest_phase(leanest.parts)
    if spare < 0:
        raise InputError(_refusal(leanest, settings, model, work))
    history = min(_history(settings, sampling), room // 8, spare)
    held["history"] = history
    return _fit(model, settings, learning, sampling, budget, held, room - history)


def _fit(
    model: Sizes,
    settings: ModelSettings,
    learning: Learning | None,
    sampling: Sampling | None,
    budget: int,
    held: dict[str, int],
    room: int,
) -> Plan:
    """Fits each phase into `room`. Where it cannot, the choice is the leanest."""
    phases = {"loading": 2 * model.width * model.largest_tensor if model.is_quantised else 0}
    rollout, rows, tokens, recompute, logit_rows = Budget(), 0, 0, False, 0
    if sampling:
        most = min(Budget.max_seqs, sampling.work.groups * sampling.work.group_size)
        rows = next((n for n in range(most, 0, -1) if sampling.rollout(n) <= room), 1)
        sizes = sampling.storage(rows), sampling.token_bytes(), sampling.seq_bytes()
        rollout = Budget(most, *sizes, Budget.prefill_tokens, held.get("history", 0))
        phases["rollout"] = sampling.rollout(rows)
    if learning and isinstance(settings, WeightSettings):
        for logit_rows in _LOGIT_ROWS:  # a smaller chunk is the last resort
            learning = replace(learning, logit_rows=logit_rows)
            tokens, recompute = _passes(learning, settings.gradient_checkpointing, room)
            phases["training_pass"] = learning.training_pass(tokens, recompute)
            if phases["training_pass"] <= room:
                break
        phases["optimiser_step"] = learning.optimiser()

    parts = {name: int(size) for name, size in (held | phases).items() if size}
    parts["buffer_cache"] = _peak(parts) // (device.CACHE_SHARE - 1)
    return Plan(budget, rollout, tokens, recompute, logit_rows, rows, parts)


def _peak(parts: Mapping[str, int]) -> int:
    held = sum(size for name, size in parts.items() if name not in _PHASES)
    return held + _largest_phase(parts)


def _largest_phase(parts: Mapping[str, int]) -> int:
    return max(parts.get(name, 0) for name in _PHASES)


def _adapter_size(settings: ModelSettings) -> tuple[int, int]:
    """The parameters and the rank of --adapter."""
    if not settings.adapter:
        return 0, 0
    adapter = read_adapter(settings.adapter)
    return sum(weight.size for weight in adapter.weights.values()), adapter.rank


def _learning(model: Sizes, settings: ModelSettings, work: Work) -> Learning | None:
    if not isinstance(settings, WeightSettings):
        return None
    if settings.train_mode == "full":
        trained, rank = model.parameters, 0
    elif settings.adapter:
        trained, rank = _adapter_size(settings)
    else:
        trained, rank = settings.lora_r * model.lora_parameters, settings.lora_r
    updates = settings.objective.updates_per_step if isinstance(settings, ObjectiveSettings) else 1
    return Learning(model, work, trained, rank, settings.lora_dropout > 0, updates)


def _sampling(model: Sizes, settings: ModelSettings, work: Work) -> Sampling | None:
    if getattr(settings, "eval_dataset", None):  # each of its rows has a prompt of its own
        work = replace(
            work, group_size=1, groups=max(_EVALUATED_ROWS, work.groups * work.group_size)
        )
    elif isinstance(settings, WeightSettings) and not isinstance(settings, GroupSettings):
        return None
    engine = settings if isinstance(settings, EngineSettings) else EngineSettings()
    can_draft = not model.is_plain and not any(block.state for block in model.blocks)
    drafts = can_draft and (engine.speculative or bool(engine.draft_model))
    models = [model]
    if drafts and (name := engine.draft_model):
        trust = settings.trust_remote_code
        own = ModelSettings(model=name, dtype=settings.dtype, trust_remote_code=trust)
        models.append(Sizes.read(hub.locate(name, weights=False, trust_remote_code=trust), own))
    positions = 1 + engine.speculative_draft_tokens * drafts
    is_truncated = isinstance(settings, ServeSettings) or (  # any request may ask for it
        isinstance(settings, SamplingSettings) and (settings.top_p < 1 or settings.top_k > 0)
    )
    return Sampling(tuple(models), work, engine.grpo_kv_bits, positions, is_truncated)


def _held(
    folder: Path,
    model: Sizes,
    settings: ModelSettings,
    learning: Learning | None,
    sampling: Sampling | None,
) -> dict[str, int]:
    """What stays from the first step to the last."""
    process = _PROCESS_BYTES + _METAL_BYTES * device.on_gpu()
    held = {
        "process": process + _TOKENIZER_BYTES * model.vocab,
        "weights": model.weight_bytes,
        "adapter": 4 * _adapter_size(settings)[0],  # in training it stays, as the reference
        "draft_model": sum(draft.weight_bytes for draft in sampling.models[1:]) if sampling else 0,
    }
    if learning:
        held["training_state"] = learning.state()
        if not learning.rank and getattr(settings, "beta", None):
            held["reference"] = model.weight_bytes
    if isinstance(settings, RewardSettings) and settings.reward_model:
        held["reward_model"] = process + reward_model_bytes(settings)
    if isinstance(settings, VisionSettings) and settings.vlm:
        tower = Tower.read(folder, model, settings.max_image_size)
        held["vision"] = tower.weight_bytes + tower.pass_bytes + FEATURE_CACHE_BYTES
    return held


def _history(settings: ModelSettings, sampling: Sampling | None) -> int:
    """Only conversations have later turns: a task app's, and a server's."""
    if not sampling or (isinstance(settings, DataSettings) and settings.dataset is not None):
        return 0
    work = sampling.work
    tokens = work.groups * work.group_size * (work.prompt_tokens + work.completion_tokens)
    return int(min(tokens * sampling.models[0].kv_bytes(), _HISTORY_BYTES))


def _passes(learning: Learning, checkpointing: str, room: int) -> tuple[int, bool]:
    """The positions in a pass, and whether to recompute: of what fits, what computes least."""
    work = learning.work
    prompt, own, group = work.prompt_tokens, work.completion_tokens, work.group_size
    whole = prompt + group * own
    most = max(prompt + own, min(whole, pass_limit(prompt)), min(work.groups * whole, JOIN_UP_TO))
    sizes = [most, *reversed(range(prompt + own, most, own))]
    modes = {"auto": (False, True), "on": (True,), "off": (False,)}[checkpointing]

    def cost(choice: tuple[int, bool]) -> float:
        tokens, recompute = choice
        positions = group * own + prompt * math.ceil(group / ((tokens - prompt) // own))
        # A backward pass costs as much as a forward pass, or twice that if all weights are trained.
        return positions * ((2 if learning.rank else 3) + recompute)

    def size(choice: tuple[int, bool]) -> int:
        return learning.training_pass(*choice)

    choices = [(tokens, recompute) for recompute in modes for tokens in sizes]
    fitting = [choice for choice in choices if size(choice) <= room]
    return min(fitting, key=cost) if fitting else min(choices, key=size)


def _refusal(plan: Plan, settings: Any, model: Sizes, work: Work) -> str:
    """`settings` may be any command's, so each remedy asks whether its flag exists."""
    parts, mode = plan.parts, getattr(settings, "train_mode", None)
    phase = max(_PHASES, key=lambda name: parts.get(name, 0))
    counted = {name: n for name, n in parts.items() if name == phase or name not in _PHASES}
    sizes = ", ".join(
        f"{name.replace('_', ' ')} {size / 1e9:.2f}"
        for name, size in sorted(counted.items(), key=lambda item: -item[1])
        if size >= plan.peak_bytes / 100
    )
    in_pass, has_length = phase == "training_pass", phase in ("training_pass", "rollout")
    is_off = getattr(settings, "gradient_checkpointing", None) == "off"
    has_plain_kv = getattr(settings, "grpo_kv_bits", 8) is None and not model.is_plain
    is_long = phase == "rollout" or (in_pass and isinstance(settings, GroupSettings))
    remedies = {
        "--train-mode lora": mode == "full",
        "--train-mode qlora": mode == "lora" and not model.is_quantised,
        "--quantise": hasattr(settings, "quantise") and not model.is_quantised,
        "--dtype bfloat16": model.width == 4,
        "--gradient-checkpointing auto": in_pass and is_off,
        "--grpo-kv-bits 8": phase == "rollout" and has_plain_kv,
        f"a --max-completion-length below {work.completion_tokens}": is_long,
        f"a --max-seq-len below {work.prompt_tokens}": (
            has_length and 4 * work.prompt_tokens > work.completion_tokens
        ),
        "a lower --lora-r": mode in ("lora", "qlora") and not settings.adapter,
        "a lower --max-image-size": "vision" in parts,
        "a smaller --reward-model": "reward_model" in parts,
        "--speculative in place of --draft-model": "draft_model" in parts,
        "a higher --max-memory": bool(settings.max_memory),
    }
    limit = "--max-memory allows" if settings.max_memory else "this machine has"
    return (
        f"{settings.model} needs at least {math.ceil(plan.peak_bytes / 1e7) / 100:.2f} GB, and "
        f"{limit} {plan.budget_bytes / 1e9:.2f} GB. In GB: {sizes}. Try "
        f"{''.join(f'{flag}, ' for flag, helps in remedies.items() if helps)}or a smaller model."
    )
