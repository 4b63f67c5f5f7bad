"""`pmetal eval`: a model's accuracy, or a base and its adapter on the same problems and noise."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pmetal.commands.engine import build_engine, check_draft_model
from pmetal.commands.inputs import longest_prompt, read_rows, usable_rows
from pmetal.commands.loading import ModelFiles, load_model
from pmetal.commands.planning import describe_workload, fit_or_refuse
from pmetal.config.commands import EvalSettings
from pmetal.config.sections import RewardSettings, SamplingSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.scheduler import Budget
from pmetal.errors import InputError, RunError
from pmetal.evaluation.evaluator import sample_all
from pmetal.evaluation.figures import ProblemResult, difference, figures
from pmetal.memory.costs import BatchShape
from pmetal.models.adapter_import import read_adapter
from pmetal.ops import device
from pmetal.ops.noise import key_of
from pmetal.records import Group
from pmetal.reporting.progress import counting
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import DatasetSource

logger = logging.getLogger(__name__)

_MANY_TRUNCATED = 0.2


def run(settings: EvalSettings) -> dict[str, Any]:
    began, samples = time.perf_counter(), _samples(settings)
    dataset = _with_gold(read_rows(settings, default_splits=("test", "validation", "train")))
    with Scorer(choose_rewards(RewardSettings(), has_gold=True)) as scorer:
        model = ModelFiles.find(settings)
        check_draft_model(model.chat, settings)
        dataset = usable_rows(dataset, settings, model.chat, scorer)
        sides = dict(_try_each_side(settings, model, dataset, scorer, samples))

    # The sides are compared on the problems where both have a grade.
    pairs = [pair for pair in zip(*sides.values(), strict=True) if all(o.graded for o in pair)]
    if not pairs:
        raise RunError("Grading failed on every problem. The warnings above say why.")
    sides = dict(zip(sides, map(list, zip(*pairs, strict=True)), strict=True))
    results = {side: figures(outcomes, samples) for side, outcomes in sides.items()}
    for side, result in results.items():
        if (share := result["clipped_ratio"]) > _MANY_TRUNCATED:
            logger.warning(
                "%.0f%% of the %s's samples were cut off. Raise --max-completion-length, unless "
                "that limit is part of the task.",
                *(100 * share, side),
            )
    return {
        "ok": True,
        "model": settings.model,
        "dataset": dataset.name,
        "problems": len(pairs),
        "skipped_rows": dataset.skipped + len(dataset.problems) - len(pairs),
        "samples": samples,
        "temperature": settings.temperature,
        **results,
        **({"difference": difference(pairs, samples)} if settings.adapter else {}),
        "device": device.name(),
        "wall_s": time.perf_counter() - began,
    }


def _samples(settings: EvalSettings) -> int:
    if settings.temperature > 0 and settings.top_k != 1:
        return settings.num_generations
    if "num_generations" in settings.model_fields_set and settings.num_generations > 1:
        logger.warning("Greedy samples are all the same, so each problem is sampled once.")
    return 1


def _with_gold(dataset: Dataset) -> Dataset:
    problems = tuple(problem for problem in dataset.problems if problem.gold is not None)
    if not problems:
        raise InputError(
            f"{dataset.name} has no gold answers to grade by. Name them with --response-column."
        )
    skipped = dataset.skipped + len(dataset.problems) - len(problems)
    return replace(dataset, problems=problems, skipped=skipped)


class _CountedSource(DatasetSource):
    count: Callable[[int], None]

    def advance(self) -> list[Group]:
        groups = super().advance()
        self.count(len(groups))
        return groups


def _try_each_side(
    settings: EvalSettings, model: ModelFiles, dataset: Dataset, scorer: Scorer, samples: int
) -> Iterator[tuple[str, list[ProblemResult]]]:
    problems, chat, world = dataset.problems, model.chat, World()
    adapter = read_adapter(settings.adapter) if settings.adapter else None
    at_once = min(len(problems), math.ceil(Budget.max_seqs / samples))
    batch = BatchShape(
        longest_prompt(chat, problems), settings.max_completion_length, samples, at_once
    )
    plan = fit_or_refuse(describe_workload(model.folder, settings, batch, adapter), settings)
    policy = load_model(model, plan, adapter)
    sides: dict[str, contextlib.AbstractContextManager[None]] = {"base": policy.as_reference()}
    if adapter:
        sides["adapter"] = contextlib.nullcontext()

    engine = build_engine(policy, chat, settings, plan.rollout)
    source = _CountedSource(
        problems,
        chat,
        engine,
        settings.section(SamplingSettings),
        samples,
        key_of(settings.seed, "eval"),
    )
    own = sum(map(world.owns, range(len(problems))))
    for side, weights in sides.items():
        with weights, counting(side, own, "problems") as source.count:
            outcomes = [
                ProblemResult.of(scored, scorer) for scored in sample_all(source, scorer, world)
            ]
        yield side, outcomes
