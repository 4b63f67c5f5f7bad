"""`pmetal train`: supervised fine-tuning on worked solutions or chats."""

import contextlib
import functools
import logging
import re
from collections.abc import Sequence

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
from pmetal.data.columns import plain_name
from pmetal.memory.costs import BatchShape
from pmetal.models.chat import ASK_FOR_BOX, Chat
from pmetal.models.pack import Tree
from pmetal.models.replies import taught_group, taught_turns
from pmetal.records import ASK_FOR_LETTER, Problem
from pmetal.training.sft import SFT, SupervisedExamples

logger = logging.getLogger(__name__)

_SAMPLED = 256  # rows that decide whether a dataset is maths
_LATEX = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_AMOUNT = re.compile(r"\W?\d[\d.,/]* [a-z ]{1,20}")  # 18 dollars
_NOT_MATHS = re.compile(r'[^\W\d_]{4}|["_]\w{2}|^[A-Za-z]+[-_ ]?\d+$')  # a word, JSON, a label


def run(settings: TrainSettings) -> Summary:
    return run_training(settings, lambda world, stack: _prepare(settings, stack))


def instruction_for(problems: Sequence[Problem]) -> str:
    """The request for a boxed answer if most gold answers are maths, and otherwise "".

    `pmetal grpo` will train such rows with `accuracy`, so a warm start needs the same prompt.
    """
    graded = [problem for problem in problems if problem.gold is not None]
    sample = graded[:: max(1, len(graded) // _SAMPLED)]
    return ASK_FOR_BOX if 2 * sum(map(_is_maths, sample)) > len(sample) else ""


def _is_maths(problem: Problem) -> bool:
    gold = problem.gold or ""
    if "\\boxed" in (problem.reply or "") or ASK_FOR_LETTER in str(problem.prompt):
        return True
    columns = set(map(plain_name, problem.columns))
    if "label" in columns and columns & {"text", "sentence"}:  # a class may be a number
        return False
    has_maths = re.search(r"\d|\\[a-zA-Z]", gold) and len(gold) <= 100
    is_formula = has_maths and not _NOT_MATHS.search(_LATEX.sub(" ", gold))
    return bool(is_formula or _AMOUNT.fullmatch(gold))


def _prepare(settings: TrainSettings, stack: contextlib.ExitStack) -> PreparedRun:
    dataset = read_rows(settings)
    if settings.thinking is None and any(problem.thinking for problem in dataset.problems):
        logger.info(
            "The rows have thinking, so the prompts ask for it, as --reasoning-rewards does."
        )
        settings = settings.model_copy(update={"reasoning_rewards": True})
    model = ModelFiles.find(settings)
    chat, size = model.chat, settings.prompts_per_step
    dataset = usable_rows(dataset, settings, chat, None)
    eval_set = read_eval_set(settings, chat, dataset, None, stack)

    problems = dataset.problems
    prompt = longest_prompt(chat, [*problems, *(eval_set.problems if eval_set else ())])
    reply = max(_reply_tokens(chat, problem) for problem in likely_longest(problems, _reply_size))
    reply = max(reply, settings.max_completion_length if eval_set else 0)
    return PreparedRun(
        *(settings, model, dataset, eval_set, BatchShape(prompt, reply, 1, size), SFT),
        temperature=1.0,
        make_source=lambda engine, steps: SupervisedExamples(problems, chat, size, settings.seed),
        preview=functools.partial(preview_rows, chat, problems),
    )


def _reply_tokens(chat: Chat, problem: Problem) -> int:
    """The tokens that a row's taught turns add to its prompt in a training pass."""
    group = taught_group(chat, problem)
    return max(1, Tree.of(group, group.completions[0].turns).size + 1 - len(group.prompt.ids))


def _reply_size(problem: Problem) -> float:
    """An estimate in characters. A row with no reply ranks first, to be refused before training."""
    if not (turns := len(taught_turns(problem))):
        return float("inf")
    size = len(problem.reply or problem.gold or "") + len(problem.thinking or "")
    if turns > 1 or not problem.reply or any("tool_calls" in m for m in problem.continuation):
        # A template may rewrite earlier turns, and then each turn needs its own copy of them.
        size += turns * len(str(problem.continuation)) + (turns - 1) * len(str(problem.prompt))
    return size
