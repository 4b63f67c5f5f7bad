"""`pmetal train`: supervised fine-tuning on worked solutions or chats."""

import functools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

from pmetal.commands.eval_set import hold_out, read_eval_set
from pmetal.commands.finish import Summary
from pmetal.commands.inputs import (
    has_gold,
    likely_longest,
    longest_prompt,
    preview_rows,
    usable_rows,
    without,
)
from pmetal.commands.loading import Instruct, ModelFiles
from pmetal.commands.prepared import PreparedRun, RunStart
from pmetal.commands.rewarding import box_or_as_trained, instruction_for_rewards
from pmetal.commands.tools import open_toolbox, read_rows_for
from pmetal.commands.training_run import run_training
from pmetal.config.commands import TrainSettings
from pmetal.config.sections import RewardSettings, SamplingSettings
from pmetal.data.columns import plain_name
from pmetal.data.dataset import Dataset
from pmetal.memory.costs import BatchShape
from pmetal.models.chat import ASK_FOR_BOX
from pmetal.models.pack import Tree
from pmetal.models.replies import taught_group, taught_turns
from pmetal.records import ASK_FOR_LETTER, Group, Problem
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import DatasetSource
from pmetal.training.sft import SFT, SupervisedExamples

logger = logging.getLogger(__name__)

_TEMPLATE_TOKENS = 1024
_SAMPLED = 256  # rows that decide whether a dataset is maths
_LATEX = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_AMOUNT = re.compile(r"\W?\d[\d.,/]* [a-z ]{1,20}")  # 18 dollars
_NOT_MATHS = re.compile(r'[^\W\d_]{4}|["_]\w{2}|^[A-Za-z]+[-_ ]?\d+$')  # a word, JSON, a label


def run(settings: TrainSettings) -> Summary:
    return run_training(settings, functools.partial(_prepare, settings))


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


def _prepare(settings: TrainSettings, start: RunStart) -> PreparedRun:
    toolbox = open_toolbox(settings, start.stack)
    dataset = read_rows_for(toolbox, settings)
    if settings.thinking is None and any(problem.thinking for problem in dataset.problems):
        logger.info(
            "The rows have thinking, so the prompts ask for it, as --reasoning-rewards does."
        )
        settings = settings.model_copy(update={"reasoning_rewards": True})
    settings = start.migrated(settings, dataset.problems)
    scorer, is_maths = None, not settings.reward and bool(instruction_for(dataset.problems))
    instruction: Instruct = functools.partial(box_or_as_trained, is_maths)
    if settings.reward:
        rewards = choose_rewards(settings.section(RewardSettings), has_gold=True)
        scorer = start.stack.enter_context(Scorer(rewards))
        instruction = instruction_for_rewards(scorer, dataset)
    model = start.find_model(settings, instruction)
    chat, size = model.chat, settings.prompts_per_step
    dataset = usable_rows(dataset, settings, chat, scorer)
    dataset, held_out = hold_out(_within_context(dataset, model), settings.eval_fraction)
    make_source = functools.partial(
        DatasetSource, chat=chat, settings=settings.section(SamplingSettings)
    )
    eval_set = read_eval_set(
        settings, model, dataset, scorer, start.stack, toolbox, make_source, held_out
    )
    # The loss is the measure if nothing grades a reply, or an answer would need tools to run.
    if eval_set and (toolbox or not (scorer or (is_maths and has_gold(eval_set.problems)))):
        examples = [taught_group(chat, problem) for problem in eval_set.problems]
        eval_set = replace(eval_set, measure="loss", examples=examples)

    problems = dataset.problems
    prompt = longest_prompt(chat, [*problems, *(eval_set.problems if eval_set else ())])
    reply = max(_reply_tokens(taught_group(chat, p)) for p in likely_longest(problems, _reply_size))
    for example in eval_set.examples if eval_set else ():
        reply = max(reply, _reply_tokens(example))
    reply = max(reply, settings.max_completion_length if eval_set else 0)
    return PreparedRun(
        *(settings, model, dataset, eval_set, BatchShape(prompt, reply, 1, size), SFT),
        temperature=1.0,
        make_source=lambda engine, steps: SupervisedExamples(problems, chat, size, settings.seed),
        preview=functools.partial(preview_rows, chat, problems),
    )


def _within_context(dataset: Dataset, model: ModelFiles) -> Dataset:
    """Skips the rows whose replies run past the end of the model's context."""
    if not (limit := model.context_length):
        return dataset

    def is_long(problem: Problem) -> bool:
        replies = problem.continuation, problem.thinking, problem.reply or problem.gold
        text = str([problem.messages, problem.tools, replies])
        # A token is a byte or more, and a template adds far less than this to a row.
        if len(text.encode(errors="replace")) + _TEMPLATE_TOKENS < limit and not problem.images:
            return False
        group = taught_group(model.chat, problem)
        return any(len(t.context) + len(t.ids) > limit for t in group.completions[0].turns)

    if not (long := [n for n, problem in enumerate(dataset.problems) if is_long(problem)]):
        return dataset
    over = f"do not fit, with their replies, in the model's context of {limit} tokens"
    first = dataset.problems[long[0]].origin
    logger.warning(
        "Skipping %d of %d rows that %s. The first is %s.",
        *(len(long), len(dataset.problems), over, first),
    )
    return without(dataset, long, f"The rows {over}. Choose another --model.")


def _reply_tokens(group: Group) -> int:
    """The tokens that a row's taught turns add to its prompt in a training pass."""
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
