"""Builds the list of weighted rewards that the settings ask for."""

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pmetal.config.sections import TASK_REWARDS, RewardSettings
from pmetal.errors import InputError
from pmetal.rewards import rules
from pmetal.rewards.default_accuracy import DefaultAccuracy
from pmetal.rewards.function import UserFunction
from pmetal.rewards.math.accuracy import Accuracy
from pmetal.rewards.model.reward_model import RewardModel
from pmetal.rewards.reward import Reward, Weighted
from pmetal.rewards.tasks.catalogue import task_reward

# These weights are fractions of the weight of `accuracy`, or of the task reward. Together they
# add up to less than it, so that a right answer always scores higher than a wrong one.
_FORMAT_SHARE = 0.2
_LENGTH_SHARE = 0.5
_RESERVED = ("accuracy", "format", "repetition", "overlong", "task", "reward_model")


def choose_rewards(
    settings: RewardSettings,
    *,
    has_gold: bool,
    reasoning: bool = False,
    overlong: tuple[int, float] | None = None,
    task: bool = False,
    environment: Sequence[Weighted] = (),
    may_be_empty: bool = False,
) -> list[Weighted]:
    """Returns the rewards to use, without starting their worker processes.

    `reasoning` adds the format and repetition rewards. `overlong` adds DAPO's length penalty: it
    holds the token limit, and the final fraction of it in which the penalty grows. `task` says
    that the completions are a task app's episodes. `environment` has the environments' own rewards.
    """
    built_in: dict[str, Reward] = {
        "accuracy": Accuracy(settings.reward_timeout),
        "format": rules.Rule(rules.form),
        "repetition": rules.Rule(rules.repetition),
    }
    posed = task_reward(settings)
    if posed and task:
        raise InputError(f"--reward {posed[0]} needs a --dataset's rows. Drop it, or --task-url.")
    if posed:
        built_in[posed[0]] = posed[1]
        built_in["format"] = rules.Rule(functools.partial(rules.form, needs_mark=False))
    if "judge" in settings.built_in_rewards:
        from pmetal.rewards.judge import Judge  # whose HTTP client is slow to import

        built_in["judge"] = Judge(settings)
    if task:
        built_in["task"] = rules.TaskReward()
    chosen = {term.name: term for term in environment}

    def add(name: str, reward: Reward, weight: float = 1.0) -> None:
        chosen.setdefault(name, Weighted(name, reward, weight))

    offered = list(dict.fromkeys([*built_in, *TASK_REWARDS, "judge"]))
    seen: list[Any] = []
    for spec in settings.reward:
        source, weight = _split_weight(spec) if isinstance(spec, str) else (spec, 1.0)
        if source in seen:
            raise InputError(f"--reward {source} is given twice. Give it once, with @WEIGHT.")
        seen.append(source)
        if isinstance(source, str) and source in built_in:
            add(source, built_in[source], weight)
        else:
            name = _distinct(_name(source, offered), [*chosen, *built_in, *_RESERVED])
            as_messages = settings.reward_messages or task
            timeout, concurrency = settings.reward_timeout, settings.reward_concurrency
            add(name, UserFunction(name, source, timeout, as_messages, concurrency), weight)

    if "accuracy" in chosen and not has_gold:
        raise InputError(
            "The accuracy reward needs gold answers, and no row has one. "
            "Name their column with --response-column."
        )
    if task:
        add("task", built_in["task"])
    elif has_gold and not (settings.reward or environment):
        add("accuracy", DefaultAccuracy(settings.reward_timeout))
    if settings.reward_model:
        add("reward_model", RewardModel(settings), settings.reward_model_weight)
    if not (chosen or may_be_empty):
        format_only = " To train on the format alone, give --reward format." if reasoning else ""
        raise InputError(
            "There is nothing to reward: no row has a gold answer. Name the column of answers "
            f"with --response-column, or give --reward or --reward-model.{format_only}"
        )

    graded = chosen.get(posed[0] if posed else "accuracy")
    main = abs(graded.weight) if graded else 1.0
    if reasoning:
        add("format", built_in["format"], _FORMAT_SHARE * main)
        add("repetition", built_in["repetition"], _FORMAT_SHARE * main)
    if overlong and overlong[1] > 0:
        add("overlong", rules.overlong(*overlong), _LENGTH_SHARE * main if reasoning else 1.0)
    return list(chosen.values())


def _split_weight(spec: str) -> tuple[str, float]:
    source, at, text = spec.rpartition("@")
    if not at or ":" in text:  # the @ is part of a folder's name
        return spec, 1.0
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise InputError(f"--reward {spec}: the weight must be a number, as in {source}@0.5.")
    return source, weight


def _name(source: str | Callable[..., Any], built_in: list[str]) -> str:
    """Returns the function's name. Refuses a missing file or module, without importing it."""
    if not isinstance(source, str):
        while isinstance(source, functools.partial):
            source = source.func
        return getattr(source, "__name__", type(source).__name__).strip("<>")
    where, _, name = source.rpartition(":")
    if not where or not name:
        raise InputError(
            f"Unknown reward {source!r}. "
            f"Give one of {', '.join(built_in)}, or file.py:function, or module:function."
        )
    package = where.partition(".")[0]
    if where.endswith(".py"):
        if not Path(where).expanduser().is_file():
            raise InputError(f"--reward {source}: there is no file {where}. Check the path.")
    elif not package.isidentifier() or not _can_import(package):
        raise InputError(
            f"--reward {source}: there is no module {where}. Install it, or give file.py:function."
        )
    return name


def _can_import(package: str) -> bool:
    if package == "__main__":  # config.toml records this for a function passed from Python
        return False
    local = Path(package).is_dir() or Path(f"{package}.py").is_file()
    return local or importlib.util.find_spec(package) is not None


def _distinct(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 3))]
    return next(candidate for candidate in candidates if candidate not in taken)
