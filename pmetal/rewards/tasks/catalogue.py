"""Makes the reward that poses the task, if the settings name one."""

import os

from pmetal.config.sections import TASK_REWARDS, RewardSettings
from pmetal.data.row_view import SourceRow, View
from pmetal.errors import InputError
from pmetal.rewards.reward import Reward
from pmetal.rewards.tasks.exact import Exact
from pmetal.rewards.tasks.json_match import JsonMatch
from pmetal.rewards.tasks.python.python_tests import PythonTests
from pmetal.rewards.tasks.sql.sql_match import SqlMatch

_MOST_PROCESSES = 4  # by default; each may take a gigabyte beside the model


def task_reward(settings: RewardSettings) -> tuple[str, Reward] | None:
    """Returns its name too. No process is started."""
    names = [name for name in TASK_REWARDS if name in settings.built_in_rewards]
    if len(names) > 1:
        raise InputError(
            f"--reward {names[0]} and --reward {names[1]} ask for different replies. Give one."
        )
    seconds = min(settings.execution_timeout, settings.reward_timeout)
    processes = settings.reward_concurrency or min(_MOST_PROCESSES, os.cpu_count() or 1)
    match names:
        case ["exact"]:
            return "exact", Exact(settings.gold_list)
        case ["json"]:
            return "json", JsonMatch(settings.json_schema, seconds)
        case ["sql"]:
            return "sql", SqlMatch(settings.database_dir, seconds, processes)
        case ["python_tests"]:
            return "python_tests", PythonTests(seconds, processes)
    return None


def row_view(settings: RewardSettings) -> View:
    """How the chosen rewards read a row."""
    posed = task_reward(settings)
    return posed[1].view if posed else SourceRow.problem
