"""`pmetal eval`: a model's accuracy, or a base and its adapter on the same problems and noise."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pmetal.config.commands import EvalSettings
from pmetal.config.sections import RewardSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.distributed.world import World
from pmetal.engine.build import build_engine, check_draft_model
from pmetal.engine.scheduler import Budget
from pmetal.errors import InputError, RunError
from pmetal.evaluation.evaluator import try_all
from pmetal.evaluation.stats import LEVEL, interval, paired_p_value, pass_at
from pmetal.memory.plan import BatchShape, plan_memory
from pmetal.models.adapter_import import read_adapter
from pmetal.ops import device, registry
from pmetal.ops.noise import key_of
from pmetal.records import Group, ScoredGroup
from pmetal.reporting.progress import counting
from pmetal.rewards.scorer import Scorer, choose_rewards
from pmetal.rollout.source import DatasetSource
from pmetal.training.preflight import ModelFiles, likely_longest, prompt_size, usable_rows

logger = logging.getLogger(__name__)

_MANY_TRUNCATED = 0.2


@dataclass(frozen=True, slots=True)
class Outcome:
    """Counts over one problem's samples."""

    right: int
    graded: int
    majority_is_right: bool
    tokens: int
    truncated: int

    @classmethod
    def of(cls, scored: ScoredGroup, scorer: Scorer) -> "Outcome":
        scores = [score for score in scored.scores if score.total is not None]
        winner = scorer.vote([score.extracted for score in scores])
        completions = scored.group.completions
        return cls(
            right=sum(score.total == 1 for score in scores),
            graded=len(scores),
            majority_is_right=winner is not None and scores[winner].total == 1,
            tokens=sum(completion.length for completion in completions),
            truncated=sum(completion.truncated for completion in completions),
        )

    @property
    def accuracy(self) -> float:
        return self.right / self.graded


def assess(settings: EvalSettings) -> dict[str, Any]:
    began, samples = time.perf_counter(), _samples(settings)
    dataset = _with_gold(load_dataset(settings))
    with Scorer(choose_rewards(RewardSettings(), has_gold=True)) as scorer:
        model = ModelFiles.find(settings)
        check_draft_model(model.chat, settings, settings)
        dataset = usable_rows(dataset, model, scorer)
        sides = dict(_try_each_side(settings, model, dataset, scorer, samples))

    # The sides are compared on the problems where both have a grade.
    pairs = [pair for pair in zip(*sides.values(), strict=True) if all(o.graded for o in pair)]
    if not pairs:
        raise RunError("Grading failed on every problem. The warnings above say why.")
    sides = dict(zip(sides, map(list, zip(*pairs, strict=True)), strict=True))
    results = {side: _figures(outcomes, samples) for side, outcomes in sides.items()}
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
        **({"difference": _difference(pairs, samples)} if settings.adapter else {}),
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
) -> Iterator[tuple[str, list[Outcome]]]:
    problems, chat, world = dataset.problems, model.chat, World()
    if settings.adapter:
        read_adapter(settings.adapter)  # to refuse a bad one before the weights are fetched
    longest = max(chat.lengths(likely_longest(problems, prompt_size)))
    at_once = min(len(problems), math.ceil(Budget.max_seqs / samples))
    work = BatchShape(longest, settings.max_completion_length, samples, at_once)
    plan = plan_memory(model.folder, settings, work)
    plan.enforce()
    registry.check_kernels()
    policy = model.load(quantise=bool(settings.quantise))
    sides: dict[str, contextlib.AbstractContextManager[None]] = {"base": policy.as_reference()}
    if settings.adapter:
        policy.load_adapter(read_adapter(settings.adapter, policy.model))
        sides["adapter"] = contextlib.nullcontext()

    engine = build_engine(policy, chat, settings, settings, plan.rollout)
    source = _CountedSource(
        problems, chat, engine, settings, samples, key_of(settings.seed, "eval")
    )
    own = sum(map(world.owns, range(len(problems))))
    for side, weights in sides.items():
        with weights, counting(side, own, "problems") as source.count:
            outcomes = [Outcome.of(scored, scorer) for scored in try_all(source, scorer, world)]
        yield side, outcomes


def _figures(outcomes: Sequence[Outcome], samples: int) -> dict[str, Any]:
    accuracies, total = [outcome.accuracy for outcome in outcomes], len(outcomes) * samples
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "accuracy": statistics.fmean(accuracies),
        "interval": list(interval(accuracies, samples)),
        **{
            f"pass@{k}": statistics.fmean(pass_at(k, o.right, o.graded) for o in outcomes)
            for k in ks
        },
        "majority": statistics.fmean(outcome.majority_is_right for outcome in outcomes),
        "mean_length": sum(outcome.tokens for outcome in outcomes) / total,
        "clipped_ratio": sum(outcome.truncated for outcome in outcomes) / total,
        "ungraded": total - sum(outcome.graded for outcome in outcomes),
    }


def _difference(pairs: Sequence[tuple[Outcome, ...]], samples: int) -> dict[str, Any]:
    gains = [adapter.accuracy - base.accuracy for base, adapter in pairs]
    p_value = paired_p_value([round(gain * samples) for gain in gains])
    return {
        "accuracy": statistics.fmean(gains),
        "better": sum(gain > 0 for gain in gains),
        "worse": sum(gain < 0 for gain in gains),
        "p_value": p_value,
        "significant": p_value < LEVEL,
    }
