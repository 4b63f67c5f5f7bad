"""`pmetal grpo`: reinforcement learning, on a dataset's rows or on a task app's episodes."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace

from pmetal.commands.engine import check_draft_model
from pmetal.commands.eval_set import EvalSet, hold_out, read_eval_set
from pmetal.commands.fingerprints import digest
from pmetal.commands.finish import Summary
from pmetal.commands.inputs import (
    has_gold,
    usable_rows,
)
from pmetal.commands.prepared import PreparedRun, RunStart
from pmetal.commands.rewarding import instruction_for_rewards, make_scorer
from pmetal.commands.teacher import TeacherFiles
from pmetal.commands.tools import (
    check_tools,
    length_limits,
    open_toolbox,
    preview,
    read_rows_for,
    source_maker,
)
from pmetal.commands.training_run import run_training
from pmetal.config.commands import GrpoSettings
from pmetal.config.sections import SamplingSettings, TaskSettings
from pmetal.data.dataset import Dataset
from pmetal.distributed.world import World
from pmetal.engine.engine import Engine
from pmetal.memory.costs import BatchShape
from pmetal.ops.noise import key_of
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.collector import Collector
from pmetal.rollout.curriculum import Curriculum
from pmetal.rollout.source import GroupSource
from pmetal.server import require_http
from pmetal.training.rollout_buffer import Lookahead, RolloutBuffer

logger = logging.getLogger(__name__)


def run(settings: GrpoSettings) -> Summary:
    return run_training(settings, functools.partial(prepare, settings))


def prepare(settings: GrpoSettings, start: RunStart) -> PreparedRun:
    run = (_prepare_task_app if settings.task_url else _prepare_dataset)(settings, start)
    draws = run.total_steps * settings.prompts_per_step
    if settings.curriculum and not settings.halves_groups and draws <= len(run.dataset.problems):
        logger.warning(
            "With %s, --curriculum has no effect until problems come again. Raise --epochs.",
            "sampling ahead of training" if settings.lag else "fewer than 8 --num-generations",
        )
    return replace(run, teacher=TeacherFiles.find(settings, run.model))


def _prepare_dataset(settings: GrpoSettings, start: RunStart) -> PreparedRun:
    world, stack = start.world, start.stack
    toolbox = open_toolbox(settings, stack)
    dataset = read_rows_for(toolbox, settings)
    settings = start.migrated(settings, dataset.problems)
    scorer = stack.enter_context(make_scorer(settings, has_gold(dataset.problems), toolbox))
    model = start.find_model(settings, instruction_for_rewards(scorer, dataset))
    check_draft_model(model.chat, settings)
    dataset = usable_rows(dataset, settings, model.chat, scorer)
    dataset, held_out = hold_out(dataset, settings.eval_fraction)
    problems, size = dataset.problems, settings.num_generations
    check_tools(model, toolbox, problems)
    steps = settings.total_steps(len(problems))
    make_source = source_maker(settings, model.chat, toolbox, scorer, steps)
    eval_set = read_eval_set(
        settings, model, dataset, scorer, stack, toolbox, make_source, held_out
    )
    every = [*problems, *(eval_set.problems if eval_set else ())]
    batch = _batch(settings, *length_limits(model, every, settings.max_completion_length))

    def make_groups(engine: Engine, key: int) -> GroupSource:
        return make_source(problems=problems, engine=engine, group_size=size, key=key)

    return PreparedRun(
        *(settings, model, dataset, eval_set, batch, settings.objective),
        temperature=settings.temperature,
        make_source=functools.partial(_buffer, settings, world, scorer, make_groups),
        preview=functools.partial(preview, model.chat, toolbox, problems),
        reward_input="messages" if toolbox else scorer.reward_input,
    )


def _prepare_task_app(settings: GrpoSettings, start: RunStart) -> PreparedRun:
    world, stack = start.world, start.stack
    require_http("--task-url")
    from pmetal.rollout.task_app.source import Seeds, TaskApp

    app = TaskApp(settings.section(TaskSettings), world.rank, world.size, stack)
    seeds, held_out = settings.training_seeds, settings.held_out_seeds
    which = f"Seeds {seeds.start} to {seeds.stop - 1} of {settings.task_env or 'the app'}"
    # The address is no part of the fingerprint: an app may have moved before a resume.
    dataset = Dataset(
        Seeds(seeds), app.url, f"{which}.", fingerprint=digest(settings.task_env, seeds)
    )
    logger.info("%s is up. %s are the problems.", app.url, which)
    scorer = stack.enter_context(make_scorer(settings, has_gold=False))
    scorer.check(dataset.problems[:1])
    model = start.find_model(settings, instruction_for_rewards(scorer, dataset))
    check_draft_model(model.chat, settings)
    app.listen(settings.model, model.chat, settings.section(SamplingSettings))
    eval_set = None
    if settings.eval_every or settings.task_eval_seeds:
        source = functools.partial(
            app.source, held_out, "eval", 1, key=key_of(settings.seed, "eval")
        )
        eval_set = EvalSet(
            Seeds(held_out), digest(settings.task_env, held_out), source, scorer, "reward"
        )
    make_groups = functools.partial(app.source, seeds, "rl", settings.num_generations)
    return PreparedRun(
        *(
            settings,
            model,
            dataset,
            eval_set,
            _batch(settings, model.chat.settings.max_seq_len, settings.max_completion_length),
        ),
        algorithm=settings.objective,
        temperature=settings.temperature,
        make_source=functools.partial(_buffer, settings, world, scorer, make_groups),
        preview=functools.partial(app.preview, seeds[0]),
        reward_input=scorer.reward_input,
    )


def _batch(settings: GrpoSettings, prompt_tokens: int, completion_tokens: int) -> BatchShape:
    size, groups = settings.num_generations, settings.prompts_per_step
    return BatchShape(prompt_tokens, completion_tokens, size, groups)


def _buffer(
    settings: GrpoSettings,
    world: World,
    scorer: Scorer,
    make_groups: Callable[[Engine, int], GroupSource],
    engine: Engine,
    total_steps: int,
) -> RolloutBuffer:
    source = make_groups(engine, key_of(settings.seed, "train"))
    collector = Collector(source, scorer, world, total_steps)
    lookahead = Lookahead(settings.lag, finished=settings.lag)
    if settings.partial_rollouts:  # with --async-rewards, the next step is scored during the update
        lookahead = Lookahead(settings.lag, int(settings.async_rewards), total_steps)
    prompts = settings.prompts_per_step
    dynamic = settings.objective.dynamic_sampling and not settings.teacher  # every group teaches
    problems = len(source.problems)
    curriculum = Curriculum(problems, settings.halves_groups) if settings.curriculum else None
    return RolloutBuffer(collector, prompts, lookahead, dynamic, settings.seed, curriculum)
