"""The held-out problems of a training run, and what measures the policy on them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pmetal.commands.fingerprints import digest
from pmetal.commands.inputs import has_gold, usable_rows, without
from pmetal.commands.loading import ModelFiles
from pmetal.commands.tools import MakeSource, read_rows_for
from pmetal.config.commands import TrainingSettings
from pmetal.config.sections import RewardSettings
from pmetal.data.dataset import Dataset
from pmetal.engine.engine import Engine
from pmetal.errors import InputError
from pmetal.evaluation.figures import Measure, measure_of
from pmetal.evaluation.overlap import ProblemHashes, problem_hash
from pmetal.ops.noise import key_of
from pmetal.records import Group, Problem
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rollout.source import GroupSource
from pmetal.rollout.tools.toolbox import Toolbox

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    problems: Sequence[Problem]
    fingerprint: str
    make_source: Callable[[Engine], GroupSource]
    scorer: Scorer
    measure: Measure
    grader: Scorer | None = None  # logs `accuracy`, where that is not among the run's rewards
    examples: Sequence[Group] = ()  # with their own replies, if the measure is the loss


def hold_out(dataset: Dataset, fraction: float | None) -> tuple[Dataset, Dataset | None]:
    """Splits the rows into those to train on, and those that --eval-fraction holds out.

    The choice depends only on the prompts. So every run on a dataset holds out the same rows, and
    rows with one prompt stay together.
    """
    if not fraction:
        return dataset, None
    hashes = [problem_hash(problem) for problem in dataset.problems]
    distinct = sorted(set(hashes))
    count = round(fraction * len(distinct))
    if not 0 < count < len(distinct):
        raise InputError(
            f"--eval-fraction {fraction:g} of {len(distinct)} different prompts leaves none to "
            f"{'train' if count else 'evaluate'} on. Change it, or use --eval-dataset."
        )

    def side(is_held_out: bool) -> Dataset:
        pairs = zip(dataset.problems, hashes, strict=True)
        problems = tuple(p for p, key in pairs if (key < distinct[count]) == is_held_out)
        fingerprint = digest(dataset.fingerprint, count, is_held_out)
        return replace(dataset, problems=problems, fingerprint=fingerprint)

    training, held_out = side(False), side(True)
    logger.info("%d of the %d rows are held out.", len(held_out.problems), len(hashes))
    return training, held_out


def read_eval_set(
    settings: TrainingSettings,
    model: ModelFiles,
    training: Dataset,
    scorer: Scorer | None,
    stack: contextlib.ExitStack,
    toolbox: Toolbox | None,
    make_source: MakeSource,
    held_out: Dataset | None,
) -> EvalSet | None:
    """`scorer` has the run's rewards. Supervised training may have none, and then uses accuracy.

    `held_out` has the rows that --eval-fraction took from the dataset.
    """
    scorer = scorer if scorer and scorer.task_rewards else None  # a teacher needs no reward
    key = key_of(settings.seed, "eval")

    def source(problems: Sequence[Problem], engine: Engine) -> GroupSource:
        return make_source(problems=problems, engine=engine, group_size=1, key=key)

    if not settings.has_eval_rows:
        if not (scorer and settings.eval_every):
            return None
        rows = training.problems  # they are empty, and an environment sets other problems by `key`
        return EvalSet(rows, "", functools.partial(source, rows), scorer, measure_of(scorer))
    dataset = held_out or read_rows_for(toolbox, settings, held_out=settings.eval_dataset)
    grader = None
    is_graded = scorer is not None and measure_of(scorer) == "accuracy"
    has_own_golds = any(problem.reference is not None for problem in dataset.problems)
    if has_gold(dataset.problems) and not is_graded and not has_own_golds:
        accuracy = choose_rewards(RewardSettings(reward=["accuracy"]), has_gold=True)
        grader = stack.enter_context(Scorer(accuracy))
    elif (is_graded or (not scorer and settings.command != "train")) and not has_gold(
        dataset.problems
    ):
        raise InputError(
            f"{dataset.name} has no gold answers to evaluate by. Name them with "
            "--response-column, give a --reward, or drop --eval-dataset and --eval-fraction."
        )
    judge = scorer or grader or stack.enter_context(Scorer([]))
    dataset = usable_rows(dataset, settings, model.chat, scorer)
    trained = ProblemHashes.of(training.problems, model.record)
    if seen := trained.find(dataset.problems):
        remedy = "All its problems are training problems too. Give --eval-dataset rows of its own."
        total, dataset = len(dataset.problems), without(dataset, seen, remedy)
        logger.warning(
            "%d of %d evaluation problems are training problems too, and are left out.",
            len(seen),
            total,
        )
    sample, grader = functools.partial(source, dataset.problems), grader if scorer else None
    return EvalSet(dataset.problems, dataset.fingerprint, sample, judge, measure_of(judge), grader)
