"""Describes a command's work to the memory planner, and explains a plan that does not fit."""

import math
from dataclasses import replace
from pathlib import Path

from pmetal.commands.teacher import TeacherFiles
from pmetal.config.commands import ModelCommandSettings
from pmetal.config.sections import (
    AsyncSettings,
    EngineSettings,
    ModelSettings,
    ObjectiveSettings,
    RewardSettings,
    SamplingSettings,
    ToolSettings,
    VisionSettings,
    WatchSettings,
    WeightSettings,
)
from pmetal.errors import InputError
from pmetal.memory.costs import BatchShape, RolloutCost, UpdateCost
from pmetal.memory.plan import MemoryPlan, Workload, plan_memory
from pmetal.memory.shape import ModelShape, VisionShape
from pmetal.models import hub
from pmetal.models.adapter import Adapter
from pmetal.ops import device
from pmetal.rewards.model.reward_model import reward_model_bytes

_EVALUATED_SEQS = 32


def describe_workload(
    folder: Path, settings: ModelCommandSettings, batch: BatchShape, adapter: Adapter | None
) -> Workload:
    """Counts whichever sections the command has, and gives the defaults to those that it lacks."""
    vision, rewards = settings.section(VisionSettings), settings.section(RewardSettings)
    weights = settings.section(WeightSettings)
    longest = batch.prompt_tokens + batch.completion_tokens
    model = ModelShape.read(
        folder,
        settings.section(ModelSettings),
        settings.quantises,
        vision.vlm,
        weights.lora_targets,
        longest,
    )
    loaded = sum(weight.size for weight in adapter.weights.values()) if adapter else 0
    update, is_full = None, weights.train_mode == "full"
    if isinstance(settings, WeightSettings):
        rank = 0 if is_full else adapter.rank if adapter else weights.lora_r
        trained = model.parameters if is_full else loaded or rank * model.lora_parameters
        recompute = {"auto": None, "on": True, "off": False}[weights.gradient_checkpointing]
        updates = settings.section(ObjectiveSettings).objective.updates_per_step
        update = UpdateCost(
            model, batch, trained, rank, weights.lora_dropout > 0, updates, recompute
        )
    return Workload(
        model,
        update,
        _rollout_cost(model, settings, batch),
        longest=longest,
        adapter_parameters=loaded,
        copies_weights=is_full and bool(getattr(settings, "beta", 0)),
        is_multi_turn=getattr(settings, "dataset", None) is None or _calls_tools(settings),
        evaluates=settings.section(WatchSettings).has_eval_rows,
        reward_model_bytes=reward_model_bytes(rewards),
        vision=VisionShape.read(folder, model, vision.max_image_size) if vision.vlm else None,
    )


def with_teacher(workload: Workload, teacher: TeacherFiles | None) -> Workload:
    if not (teacher and workload.update):
        return workload
    shape = ModelShape.read(
        teacher.folder, teacher.settings, teacher.quantise, longest=workload.longest
    )
    adapter = sum(w.nbytes for w in teacher.adapter.weights.values()) if teacher.adapter else 0
    update = replace(workload.update, teacher=shape)
    return replace(workload, update=update, teacher_bytes=shape.weight_bytes + adapter)


def fit_or_refuse(workload: Workload, settings: ModelCommandSettings) -> MemoryPlan:
    budget = int(settings.max_memory * 1e9) if settings.max_memory else device.working_set_bytes()
    plan = plan_memory(workload, budget)
    if plan.fits:
        return plan
    sizes = ", ".join(
        f"{name.replace('_', ' ')} {size / 1e9:.2f}"
        for name, size in sorted(plan.parts_at_peak.items(), key=lambda item: -item[1])
        if size >= plan.peak_bytes / 100
    )
    limit = "--max-memory allows" if settings.max_memory else "this machine has"
    remedies = "".join(f"{remedy}, " for remedy in _remedies(workload, plan, settings))
    raise InputError(
        f"{settings.model} needs at least {math.ceil(plan.peak_bytes / 1e7) / 100:.2f} GB, and "
        f"{limit} {budget / 1e9:.2f} GB. In GB: {sizes}. Try {remedies}or a smaller model."
    )


def _calls_tools(settings: ModelCommandSettings) -> bool:
    return settings.command != "train" and settings.section(ToolSettings).has_tools


def _rollout_cost(
    model: ModelShape, settings: ModelCommandSettings, batch: BatchShape
) -> RolloutCost | None:
    if settings.section(WatchSettings).has_eval_rows:  # each of them has a prompt of its own
        seqs = max(_EVALUATED_SEQS, batch.groups * batch.group_size)
        batch = replace(batch, group_size=1, groups=seqs)
    elif settings.command == "train":
        return None
    if _calls_tools(settings):  # a later turn's prompt is its own, and has the episode so far
        whole, seqs = batch.prompt_tokens + batch.completion_tokens, batch.groups * batch.group_size
        batch = replace(batch, prompt_tokens=whole, group_size=1, groups=seqs)
    engine, sampling = settings.section(EngineSettings), settings.section(SamplingSettings)
    drafts = model.is_packed and (engine.speculative or bool(engine.draft_model))
    models = [model]
    if drafts and (name := engine.draft_model):
        folder = hub.locate(name, weights=False, trust_remote_code=settings.trust_remote_code)
        models.append(
            ModelShape.read(folder, settings.section(ModelSettings, model=name), longest=1)
        )
    positions = 1 + engine.speculative_draft_tokens * drafts
    # Any request to a server may ask for top-k or top-p.
    sorts_logits = settings.command == "serve" or sampling.top_p < 1 or sampling.top_k > 0
    ahead = settings.section(AsyncSettings)
    lag = ahead.lag if ahead.partial_rollouts else 0
    return RolloutCost(tuple(models), batch, engine.grpo_kv_bits, positions, sorts_logits, lag)


def _remedies(workload: Workload, plan: MemoryPlan, settings: ModelCommandSettings) -> list[str]:
    """The flags of this command that would lower the peak."""
    model, update, mode = workload.model, workload.update, getattr(settings, "train_mode", None)
    batch = (update or workload.rollout).batch  # type: ignore[union-attr]
    in_update, in_rollout = (plan.largest_phase == name for name in ("training_pass", "rollout"))
    has_plain_kv = getattr(settings, "grpo_kv_bits", 8) is None and model.is_packed
    remedies = {
        "--train-mode lora": mode == "full",
        "--train-mode qlora": mode == "lora" and not model.is_quantised,
        "--quantise": not update and not model.is_quantised,
        "--dtype bfloat16": model.width == 4,
        "--gradient-checkpointing auto": in_update and update and update.recompute is False,
        "dropping --partial-rollouts": workload.rollout and workload.rollout.lag,
        "--grpo-kv-bits 8": in_rollout and has_plain_kv,
        f"a --max-completion-length below {batch.completion_tokens}": (
            in_rollout or (in_update and settings.command != "train")
        ),
        f"a --max-seq-len below {batch.prompt_tokens}": (
            (in_update or in_rollout) and 4 * batch.prompt_tokens > batch.completion_tokens
        ),
        "a lower --lora-r": mode in ("lora", "qlora") and not workload.adapter_parameters,
        "a lower --max-image-size": workload.vision,
        "a smaller --teacher": workload.teacher_bytes,
        "a smaller --reward-model": workload.reward_model_bytes,
        "--speculative in place of --draft-model": "draft_model" in plan.parts,
        "a higher --max-memory": settings.max_memory,
    }
    return [remedy for remedy, helps in remedies.items() if helps]
