"""`pmetal eval`: measures a model, or a base and its adapters on the same problems and seeds."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pmetal.commands.engine import build_engine, check_draft_model
from pmetal.commands.inheriting import EVAL_SPLITS, find_record
from pmetal.commands.inputs import (
    has_gold,
    usable_rows,
    without,
)
from pmetal.commands.loading import ModelFiles, load_model
from pmetal.commands.planning import describe_workload, fit_or_refuse
from pmetal.commands.rewarding import instruction_for_rewards, make_scorer
from pmetal.commands.tools import (
    check_tools,
    length_limits,
    open_toolbox,
    read_rows_for,
    source_maker,
)
from pmetal.config.commands import EvalSettings
from pmetal.config.resolve import to_plain
from pmetal.config.sections import SamplingSettings, TaskSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.scheduler import Budget
from pmetal.errors import RunError
from pmetal.evaluation.evaluator import sample_all
from pmetal.evaluation.figures import ProblemResult, difference, figures, measure_of
from pmetal.evaluation.overlap import ProblemHashes
from pmetal.evaluation.samples import SaveSamples, saving_samples
from pmetal.memory.costs import BatchShape
from pmetal.models.adapter_import import read_adapter
from pmetal.ops import device
from pmetal.ops.noise import key_of
from pmetal.records import mean
from pmetal.reporting.progress import counting
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import GroupSource
from pmetal.server import require_http

logger = logging.getLogger(__name__)

_MANY_TRUNCATED = 0.2


@dataclass(frozen=True)
class PreparedEval:
    model: ModelFiles
    dataset: Dataset
    scorer: Scorer
    prompt_tokens: int  # of the longest prompt
    make_source: Callable[..., GroupSource]  # takes `engine`, `group_size` and `key`
    overlap: int | None  # problems that were trained on; None if that is not known
    is_held_out: bool  # they were left out, since others remain


def run(settings: EvalSettings) -> dict[str, Any]:
    began, samples, world = time.perf_counter(), _samples(settings), World()
    with contextlib.ExitStack() as stack:
        save = stack.enter_context(saving_samples(None if world.rank else settings.output))
        prepare = _prepare_task_app if settings.task_url else _prepare_dataset
        task = prepare(settings, world, stack)
        check_draft_model(task.model.chat, settings)
        sides = list(_sample_each_side(settings, task, world, samples, save))

    # The sides are compared on the problems that all of them have a score for.
    shared = [row for row in zip(*sides, strict=True) if all(result.scores for result in row)]
    if not shared:
        raise RunError("The rewards scored no sample: they failed, or returned None, on every one.")
    return {
        "ok": True,
        "model": settings.model,
        "dataset": task.dataset.name,
        "split": task.dataset.split,
        "problems": len(shared),
        "skipped_rows": task.dataset.skipped + len(task.dataset.problems) - len(shared),
        "overlap": task.overlap,
        "held_out": None if task.overlap is None else task.is_held_out,
        "samples": samples,
        "temperature": settings.temperature,
        "metric": measure_of(task.scorer),
        **_results(settings, list(zip(*shared, strict=True)), samples, task.scorer),
        "device": device.name(),
        "wall_s": time.perf_counter() - began,
    }


def _samples(settings: EvalSettings) -> int:
    if settings.temperature > 0 and settings.top_k != 1:
        return settings.num_generations
    if "num_generations" in settings.model_fields_set and settings.num_generations > 1:
        logger.warning("Greedy samples are all the same, so each problem is sampled once.")
    return 1


def _prepare_dataset(
    settings: EvalSettings, world: World, stack: contextlib.ExitStack
) -> PreparedEval:
    toolbox = open_toolbox(settings, stack)
    dataset = read_rows_for(toolbox, settings, default_splits=EVAL_SPLITS)
    scorer = stack.enter_context(make_scorer(settings, has_gold(dataset.problems), toolbox))
    if measure_of(scorer) == "accuracy":
        no_gold = [index for index, problem in enumerate(dataset.problems) if problem.gold is None]
        dataset = without(dataset, no_gold, "Name the gold answers with --response-column.")
    model = ModelFiles.find(settings, instruction_for_rewards(scorer, dataset))
    dataset = usable_rows(dataset, settings, model.chat, scorer)
    check_tools(model, toolbox, dataset.problems)

    seen = [] if settings.dataset is None else _trained_on(settings, model, dataset)
    is_held_out = len(seen or ()) < len(dataset.problems)
    if seen and is_held_out:
        logger.warning(
            "%d of %d problems were trained on, and are left out.", len(seen), len(dataset.problems)
        )
        dataset = without(dataset, seen, "")
    elif seen:
        logger.warning("Every problem was trained on, so these figures flatter the model.")
    longest, _ = length_limits(model, dataset.problems, settings.max_completion_length)
    make_source = source_maker(settings, model.chat, toolbox, scorer, total_steps=1)
    source = functools.partial(make_source, problems=dataset.problems)
    return PreparedEval(
        model, dataset, scorer, longest, source, None if seen is None else len(seen), is_held_out
    )


def _trained_on(settings: EvalSettings, model: ModelFiles, dataset: Dataset) -> list[int] | None:
    """The indices of the problems that any of the adapters, or the model, was trained on."""
    seen: set[int] = set()
    for record in map(find_record, settings.adapters or [model.folder]):
        if record and record.problem_hashes is not None:
            seen.update(ProblemHashes.of((), record).find(dataset.problems))
        elif (
            record
            and not dataset.split
            and record.details.get("dataset") == to_plain(settings)["dataset"]
        ):
            seen.update(range(len(dataset.problems)))  # format 1 kept only the file's name
        else:
            return None
    return sorted(seen)


def _prepare_task_app(
    settings: EvalSettings, world: World, stack: contextlib.ExitStack
) -> PreparedEval:
    require_http("--task-url")
    from pmetal.rollout.task_app.source import Seeds, TaskApp

    app = TaskApp(settings.section(TaskSettings), world.rank, world.size, stack)
    dataset = Dataset(Seeds(settings.held_out_seeds), app.url, columns="", fingerprint="")
    scorer = stack.enter_context(make_scorer(settings, has_gold=False))
    scorer.check(dataset.problems[:1])
    model = ModelFiles.find(settings)
    app.listen(settings.model, model.chat, settings.section(SamplingSettings))
    source = functools.partial(app.source, settings.held_out_seeds, "eval")
    return PreparedEval(model, dataset, scorer, model.chat.settings.max_seq_len, source, 0, True)


def _sample_each_side(
    settings: EvalSettings, task: PreparedEval, world: World, samples: int, save: SaveSamples
) -> Iterator[list[ProblemResult]]:
    """Yields the base model's results, and then each adapter's."""
    model, count = task.model, len(task.dataset.problems)
    adapters = [read_adapter(path) for path in settings.adapters]
    largest = max(adapters, key=lambda a: sum(w.size for w in a.weights.values()), default=None)
    groups = min(count, math.ceil(Budget.max_seqs / samples))
    batch = BatchShape(task.prompt_tokens, settings.max_completion_length, samples, groups)
    plan = fit_or_refuse(describe_workload(model.folder, settings, batch, largest), settings)
    policy = load_model(model, plan, None)
    for adapter in adapters:  # to refuse one that does not fit before any time is spent
        policy.load_adapter(adapter)
        policy.unload_adapter()
    engine = build_engine(policy, model.chat, settings, plan.rollout, model.context_length)
    source = task.make_source(engine=engine, group_size=samples, key=key_of(settings.seed, "eval"))

    for number, name in enumerate(_side_names(settings)):
        if number:
            policy.unload_adapter()
            policy.load_adapter(adapters[number - 1])
        results = []
        with counting(name, count, "problems") as advance:
            for scored in sample_all(source, task.scorer, world, on_sampled=advance):
                results.append(ProblemResult.of(scored, task.scorer))
                save(name, scored)
        yield results


def _side_names(settings: EvalSettings) -> list[str]:
    paths = [str(path) for path in settings.adapters]
    return ["base", *(["adapter"] if len(paths) == 1 else paths)]


def _results(
    settings: EvalSettings, sides: Sequence[Sequence[ProblemResult]], samples: int, scorer: Scorer
) -> dict[str, Any]:
    measure = measure_of(scorer)
    base, *adapted = every = [figures(side, samples, measure) for side in sides]
    for name, side in zip(_side_names(settings), every, strict=True):
        if (share := side["clipped_ratio"]) > _MANY_TRUNCATED:
            logger.warning(
                "%.0f%% of %s's samples were cut off. Raise --max-completion-length, unless "
                "that limit is part of the task.",
                *(100 * share, f"the {name}" if name in ("base", "adapter") else name),
            )
    means = [[mean(result.scores) for result in side] for side in sides]
    results: dict[str, Any] = {"base": base}
    if adapted:
        results |= {
            "adapter": adapted[-1],
            "difference": difference(means[0], means[-1], samples, measure),
        }
    if len(adapted) > 1:
        results["adapters"] = [
            {
                "path": str(path),
                **side,
                "difference": difference(means[0], own, samples, measure),
                "difference_from_first": difference(means[1], own, samples, measure),
            }
            for path, side, own in zip(settings.adapters, adapted, means[1:], strict=True)
        ]
    return results
