"""`pmetal train`: supervised fine-tuning on worked solutions or chats."""

import contextlib
import functools
import logging

from pmetal.commands.eval_set import read_eval_set
from pmetal.commands.finish import Summary
from pmetal.commands.inputs import (
    likely_longest,
    longest_prompt,
    preview_rows,
    read_rows,
    usable_rows,
)
from pmetal.commands.loading import ModelFiles
from pmetal.commands.prepared import PreparedRun
from pmetal.commands.training_run import run_training
from pmetal.config.commands import TrainSettings
from pmetal.memory.costs import BatchShape
from pmetal.records import Problem
from pmetal.training.sft import SFT, SupervisedExamples

logger = logging.getLogger(__name__)


def run(settings: TrainSettings) -> Summary:
    return run_training(settings, lambda world, stack: _prepare(settings, stack))


def _prepare(settings: TrainSettings, stack: contextlib.ExitStack) -> PreparedRun:
    dataset = read_rows(settings)
    if settings.thinking is None and any(problem.thinking for problem in dataset.problems):
        logger.info("The rows have thinking, so prompts are those of --reasoning-rewards.")
        settings = settings.model_copy(update={"reasoning_rewards": True})
    model = ModelFiles.find(settings)
    chat, size = model.chat, settings.prompts_per_step
    dataset = usable_rows(dataset, settings, chat, None)
    eval_set = read_eval_set(settings, chat, dataset, None, stack)

    problems = dataset.problems
    prompt = longest_prompt(chat, [*problems, *(eval_set.problems if eval_set else ())])
    reply = max(len(chat.reply_ids(problem)) for problem in likely_longest(problems, _reply_size))
    reply = max(reply, settings.max_completion_length if eval_set else 0)
    return PreparedRun(
        *(settings, model, dataset, eval_set, BatchShape(prompt, reply, 1, size), SFT),
        temperature=1.0,
        make_source=lambda engine, steps: SupervisedExamples(problems, chat, size, settings.seed),
        preview=functools.partial(preview_rows, chat, problems),
    )


def _reply_size(problem: Problem) -> float:
    """A row with no reply counts as the longest, so that it is refused before training."""
    reply = problem.reply or problem.gold
    return len(reply) + len(problem.thinking or "") if reply else float("inf")
