"""`pmetal probe`: samples and scores a few groups as `pmetal grpo` would, and saves no weights."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from pmetal.commands import grpo
from pmetal.commands.prepared import PreparedRun
from pmetal.commands.start import build_loop
from pmetal.commands.training_run import check_and_plan, find_start
from pmetal.config.commands import ProbeSettings
from pmetal.data.writing import check_new_file, write_rows
from pmetal.distributed.world import World
from pmetal.errors import InputError, RunError
from pmetal.evaluation.evaluator import Evaluator
from pmetal.evaluation.probe import advice, examples, probe_metrics
from pmetal.objective.advantages import has_reward_variance
from pmetal.objective.batch import minibatches
from pmetal.ops import device
from pmetal.records import Draw, ScoredGroup
from pmetal.reporting.progress import counting
from pmetal.rollout.collector import Collector
from pmetal.training.loop import Loop
from pmetal.training.rollout_buffer import MAX_ROUNDS, RolloutBuffer
from pmetal.training.signals import Stopper

_TIMED_PROBLEMS = 32  # of the held-out ones
# The probe sees each problem once, and every group that it draws.
_PLAINLY = dict.fromkeys(
    ("dynamic_sampling", "async_rewards", "partial_rollouts", "curriculum"), False
)


def run(settings: ProbeSettings) -> dict[str, Any]:
    if (world := World()).size > 1:
        raise InputError("pmetal probe runs on one machine. Start it without mlx.launch.")
    if settings.keep:
        if settings.dataset is None:
            raise InputError("--keep writes rows of the --dataset, and there is none. Drop it.")
        check_new_file(settings.keep, "--keep")
    with contextlib.ExitStack() as stack:
        start = find_start(settings, world, None, stack)
        prepared = grpo.prepare(settings.model_copy(update=_PLAINLY), start)
        plan = check_and_plan(prepared, start)
        prepared.model.fingerprint()  # downloads the weights, which the run will not have to do
        began = time.perf_counter()
        loop = build_loop(prepared, plan, start, None, Stopper())
        loaded = time.perf_counter()
        count = min(settings.problems, len(prepared.dataset.problems))
        sampled = _sample(loop, count, settings)
        groups, group_s = sampled[:count], (time.perf_counter() - loaded) / len(sampled)
        metrics = probe_metrics(groups, loop.source.measure)
        if metrics["mean_reward"] is None and not settings.teacher:
            raise RunError("The rewards scored no sample: they failed, or returned None, on each.")
        seconds = loaded - began + _evaluation_seconds(loop.evaluator)
        step_s = _step_seconds(loop, settings, prepared, groups, group_s)

    saves = settings.curriculum or settings.objective.dynamic_sampling
    result = {
        "ok": True,
        "model": settings.model,
        "dataset": prepared.dataset.name,
        "problems": len(groups),
        "samples": settings.num_generations,
        **metrics,
        "examples": examples(groups),
        "steps": prepared.total_steps,
        "estimated_seconds": seconds + prepared.total_steps * step_s,
        "device": device.name(),
        "advice": advice(metrics, settings.max_completion_length, bool(settings.teacher), saves),
    }
    if settings.keep:
        kept = sorted(filter(has_reward_variance, groups), key=lambda one: one.group.draw.index)
        write_rows(settings.keep, [one.group.problem for one in kept])
        result |= {"keep": str(settings.keep), "kept": len(kept)}
    return result


def _sample(loop: Loop, problems: int, settings: ProbeSettings) -> list[ScoredGroup]:
    """Samples whole steps, so that each batch is as large as it will be in training."""
    buffer, size = loop.source, settings.prompts_per_step
    assert isinstance(buffer, RolloutBuffer)
    groups: list[ScoredGroup] = []
    with counting("probe", problems, "problems") as advance:
        while (left := problems - len(groups)) > 0:
            groups += buffer.score(buffer.sample(buffer.draw_problems(step=1), step=1))
            advance(min(size, left))
    return groups


def _evaluation_seconds(evaluator: Evaluator | None) -> float:
    """Estimates all of a run's evaluations, from a few of the held-out problems."""
    if not evaluator:
        return 0.0
    problems, began = len(evaluator.source.problems), time.perf_counter()
    draws = [Draw(n, n) for n in range(min(problems, _TIMED_PROBLEMS))]
    collector = Collector(evaluator.source, evaluator.scorer, evaluator.world, 1)
    collector.collect(collector.submit(draws, step=0))
    count = 1 + math.ceil(evaluator.total_steps / (evaluator.every or evaluator.total_steps))
    return (time.perf_counter() - began) * problems / len(draws) * count


def _step_seconds(
    loop: Loop,
    settings: ProbeSettings,
    run: PreparedRun,
    scored: Sequence[ScoredGroup],
    group_s: float,
) -> float:
    """Estimates a step. It times two updates, whose weights are then thrown away."""
    size, algorithm = settings.prompts_per_step, settings.objective
    groups = [one.group for one in scored]
    token_s = math.inf
    for step in (1, 2):  # the first also pays for allocating and compiling
        timed = groups[(step - 1) * size : step * size] or groups
        ones = [[1.0] * len(group.completions) for group in timed]
        began = time.perf_counter()
        loop.updater.step(minibatches(timed, ones, algorithm, run.batch.completion_tokens), step)
        tokens = sum(group.tokens for group in timed) or 1
        token_s = min(token_s, (time.perf_counter() - began) / tokens)
    update_s = token_s * sum(group.tokens for group in groups) / len(groups)

    # How many groups vary changes as the run learns. Each cost is halfway from now to when all do.
    share = sum(map(has_reward_variance, scored)) / len(scored)
    if algorithm.dynamic_sampling and not settings.teacher:
        rounds = 1 / max(share, 1 / MAX_ROUNDS)
        return size * (group_s * (1 + rounds) / 2 + update_s)
    varied = (1 + share) / 2
    return size * (group_s + update_s * (1 if algorithm.beta or settings.teacher else varied))
