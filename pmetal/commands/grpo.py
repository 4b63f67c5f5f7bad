"""`pmetal grpo`: reinforcement learning, on a dataset's rows or on a task app's episodes."""

import contextlib
import functools
import logging
from collections.abc import Callable

from pmetal.commands.engine import check_draft_model
from pmetal.commands.eval_set import EvalSet, read_eval_set
from pmetal.commands.finish import Summary
from pmetal.commands.inputs import has_gold, longest_prompt, preview_rows, read_rows, usable_rows
from pmetal.commands.loading import ModelFiles
from pmetal.commands.prepared import PreparedRun
from pmetal.commands.training_run import run_training
from pmetal.config.commands import GrpoSettings
from pmetal.config.sections import RewardSettings, SamplingSettings, TaskSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.memory.costs import BatchShape
from pmetal.ops.noise import key_of
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.collector import Collector
from pmetal.rollout.source import DatasetSource, GroupSource
from pmetal.server import require_http
from pmetal.training.rl import RolloutBuffer

logger = logging.getLogger(__name__)


def run(settings: GrpoSettings) -> Summary:
    prepare = _prepare_task_app if settings.task_url else _prepare_dataset
    return run_training(settings, functools.partial(prepare, settings))


def _prepare_dataset(
    settings: GrpoSettings, world: World, stack: contextlib.ExitStack
) -> PreparedRun:
    dataset = read_rows(settings)
    scorer = stack.enter_context(_scorer(settings, has_gold(dataset.problems)))
    model = ModelFiles.find(settings)
    check_draft_model(model.chat, settings)
    dataset = usable_rows(dataset, settings, model.chat, scorer)
    eval_set = read_eval_set(settings, model.chat, dataset, scorer, stack)
    problems = dataset.problems
    longest = longest_prompt(model.chat, [*problems, *(eval_set.problems if eval_set else ())])
    sampling, size = settings.section(SamplingSettings), settings.num_generations

    def make_groups(engine: Engine, key: int) -> GroupSource:
        return DatasetSource(problems, model.chat, engine, sampling, size, key)

    return PreparedRun(
        *(settings, model, dataset, eval_set, _batch(settings, longest), settings.objective),
        temperature=settings.temperature,
        make_source=functools.partial(_buffer, settings, world, scorer, make_groups),
        preview=functools.partial(preview_rows, model.chat, problems),
    )


def _prepare_task_app(
    settings: GrpoSettings, world: World, stack: contextlib.ExitStack
) -> PreparedRun:
    require_http("--task-url")
    from pmetal.rollout.task_app.source import Seeds, TaskApp

    app = TaskApp(settings.section(TaskSettings), world.rank, world.size, stack)
    seeds, held_out = settings.training_seeds, settings.held_out_seeds
    which = f"Seeds {seeds.start} to {seeds.stop - 1} of {settings.task_env or 'the app'}"
    # The address is no part of the fingerprint: an app may have moved before a resume.
    dataset = Dataset(Seeds(seeds), app.url, f"{which}.", fingerprint=which)
    logger.info("%s is up. %s are the problems.", app.url, which)
    scorer = stack.enter_context(_scorer(settings, has_gold=False))
    scorer.check(dataset.problems[:1])
    model = ModelFiles.find(settings)
    check_draft_model(model.chat, settings)
    app.listen(settings.model, model.chat, settings.section(SamplingSettings))
    eval_set = None
    if settings.eval_every or settings.task_eval_seeds:
        source = functools.partial(
            app.source, held_out, "eval", 1, key=key_of(settings.seed, "eval")
        )
        eval_set = EvalSet(Seeds(held_out), source, scorer)
    make_groups = functools.partial(app.source, seeds, "rl", settings.num_generations)
    return PreparedRun(
        *(settings, model, dataset, eval_set, _batch(settings, settings.max_seq_len)),
        algorithm=settings.objective,
        temperature=settings.temperature,
        make_source=functools.partial(_buffer, settings, world, scorer, make_groups),
        preview=functools.partial(app.preview, seeds[0]),
    )


def _scorer(settings: GrpoSettings, has_gold: bool) -> Scorer:
    fraction = settings.objective.overlong_fraction
    rewards = choose_rewards(
        settings.section(RewardSettings),
        has_gold=has_gold,
        reasoning=settings.reasoning_rewards,
        overlong=(settings.max_completion_length, fraction) if fraction else None,
        task=settings.task_url is not None,
    )
    return Scorer(rewards)


def _batch(settings: GrpoSettings, prompt_tokens: int) -> BatchShape:
    size, groups = settings.num_generations, settings.prompts_per_step
    return BatchShape(prompt_tokens, settings.max_completion_length, size, groups)


def _buffer(
    settings: GrpoSettings,
    world: World,
    scorer: Scorer,
    make_groups: Callable[[Engine, int], GroupSource],
    engine: Engine,
    total_steps: int,
) -> RolloutBuffer:
    source = make_groups(engine, key_of(settings.seed, "train"))
    collector, dynamic = (
        Collector(source, scorer, world, total_steps),
        settings.objective.dynamic_sampling,
    )
    return RolloutBuffer(collector, settings.prompts_per_step, settings.lag, dynamic, settings.seed)
