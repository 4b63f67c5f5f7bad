"""Sets a command up for --tools and --environment: their workers, rows, rewards and episodes."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pmetal.commands.fingerprints import digest
from pmetal.commands.inputs import completion_room, longest_prompt, preview_rows, read_rows
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import ChatSettings, InputSettings
from pmetal.config.sections import (
    EpisodeSettings,
    RewardSettings,
    SamplingSettings,
    ToolCallSettings,
)
from pmetal.data.dataset import Dataset
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Message, Problem
from pmetal.rewards.scorer import Scorer
from pmetal.rewards.worker import CallError
from pmetal.rollout.source import DatasetSource, GroupSource
from pmetal.rollout.tools.results import check_template
from pmetal.rollout.tools.rewards import EnvironmentFunction
from pmetal.rollout.tools.source import ToolSource, ToolTask
from pmetal.rollout.tools.tool_episode import opening
from pmetal.rollout.tools.toolbox import Toolbox

logger = logging.getLogger(__name__)

# Takes `problems`, `engine`, `group_size` and `key`.
MakeSource = Callable[..., GroupSource]

_EMPTY_ROWS = 64  # stand in for a dataset, where the environment sets the problems


def open_toolbox(
    settings: InputSettings | ChatSettings, stack: contextlib.ExitStack
) -> Toolbox | None:
    if not settings.has_tools:
        return None
    rewards = [spec for spec in settings.section(RewardSettings).reward if callable(spec)]
    toolbox = stack.enter_context(Toolbox(settings.section(ToolCallSettings), rewards))
    if settings.command != "train":
        schemas = (s for described in toolbox.descriptions.values() for s in described.schemas)
        names = ", ".join(dict.fromkeys(schema["function"]["name"] for schema in schemas))
        logger.info(
            "Tools run unconfined, on arguments that the model chooses: %s.", names or "none"
        )
    return toolbox


def read_rows_for(toolbox: Toolbox | None, settings: InputSettings, **options: Any) -> Dataset:
    """The rows, with the tools in their prompts. An environment's rows need no prompt."""
    if not toolbox:
        return read_rows(settings, **options)
    resets = toolbox.has_environments and settings.command != "train"
    if settings.dataset is None and options.get("held_out") is None:
        dataset = _empty_rows()
    else:
        dataset = read_rows(settings, needs_prompt=not resets, **options)
    problems = (replace(p, has_environment=resets) for p in toolbox.offer(dataset.problems))
    return replace(dataset, problems=tuple(problems))


def source_maker(
    settings: InputSettings, chat: Chat, toolbox: Toolbox | None, scorer: Scorer, total_steps: int
) -> MakeSource:
    """What samples groups for a dataset's rows: single completions, or episodes with tools."""
    sampling = settings.section(SamplingSettings)
    if not toolbox:
        return functools.partial(DatasetSource, chat=chat, settings=sampling)
    functions = [r.reward for r in scorer.rewards if isinstance(r.reward, EnvironmentFunction)]
    limits = settings.section(EpisodeSettings)
    task = ToolTask(toolbox, chat, sampling, limits, functions, total_steps)
    return functools.partial(ToolSource, task=task)


def check_tools(model: ModelFiles, toolbox: Toolbox | None, problems: Sequence[Problem]) -> None:
    """Tries the template and `reset`, and compares the tools with those of earlier training."""
    shown, earlier = common_tools(problems), model.record.tools if model.record else []
    if earlier and digest(shown) != digest(earlier) and (shown or not problems[0].tools):
        names = ", ".join(str(tool.get("function", {}).get("name")) for tool in earlier)
        logger.warning(
            "The model was trained with tools (%s) that these prompts %s. Give the same --tools "
            "or --environment to both commands.",
            *(names, "describe in other words" if shown else "do not offer"),
        )
    if toolbox:
        for described in toolbox.descriptions.values():
            if described.schemas:
                check_template(model.chat, described.schemas)
        preview(model.chat, toolbox, problems[:1])


def common_tools(problems: Sequence[Problem]) -> list[Message]:
    """The tools that every row offers. Empty if the rows differ in them."""
    first = problems[0].tools if problems else ()
    return list(first) if all(problem.tools == first for problem in problems) else []


def length_limits(
    model: ModelFiles, problems: Sequence[Problem], max_completion_length: int
) -> tuple[int, int]:
    """The most tokens in a prompt and in a completion. What `reset` adds cannot be foreseen."""
    longest = longest_prompt(model.chat, problems)
    room = completion_room(model, longest, max_completion_length)
    return model.chat.settings.max_seq_len if problems[0].has_environment else longest, room


def preview(
    chat: Chat, toolbox: Toolbox | None, problems: Sequence[Problem]
) -> tuple[str, list[int]]:
    """The first prompt, and the lengths of some. An environment is reset for the first alone."""
    first = problems[0]
    if not (toolbox and first.has_environment):
        return preview_rows(chat, problems)
    try:
        _, prompt = opening(chat, first, toolbox.loop.start(toolbox.try_reset(first)).result())
    except (CallError, InputError) as error:
        raise InputError(f"The environment fails on {first.origin}: {error}.") from None
    return prompt.text, [len(prompt.ids)]


def _empty_rows() -> Dataset:
    prompt = [{"role": "user", "content": ""}]
    origins = (f"the environment's problem {number + 1}" for number in range(_EMPTY_ROWS))
    problems = tuple(Problem(prompt, origin=o, columns={"prompt": prompt}) for o in origins)
    return Dataset(problems, "the environment", "Each prompt comes from reset.", fingerprint="")
