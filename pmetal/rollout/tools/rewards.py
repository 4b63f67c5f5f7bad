"""The rewards that read an episode's environment: its `get_reward`, and users' functions.

They run in the environment's worker as soon as the group has ended. Their verdicts are stored with
the completions, so a checkpoint needs no environment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pmetal.records import Group, Problem
from pmetal.rewards.function import UserFunction
from pmetal.rewards.reward import Progress, Reward, Verdict, Weighted
from pmetal.rewards.worker import CallError
from pmetal.rollout.tools.toolbox import Environment, Toolbox

_NO_REWARD = "environment"  # the term that counts failed episodes, if no class has `get_reward`


class StoredVerdict(Reward):
    """Passes on a verdict that was given in the worker, or the reason that the episode failed."""

    def __init__(self, name: str) -> None:
        self.name = name

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        stored = (c.tool_use.verdicts if c.tool_use else {} for c in group.completions)
        return [
            Verdict(**verdicts.get(self.name, {"failure": completion.task_failure}))
            for verdicts, completion in zip(stored, group.completions, strict=True)
        ]


class EnvironmentFunction(StoredVerdict):
    """A user's reward function that takes `environments`."""

    def __init__(self, name: str, function: UserFunction, toolbox: Toolbox) -> None:
        super().__init__(name)
        self._function, self._toolbox = function, toolbox
        source = function.source
        self._source = source if isinstance(source, str) else toolbox.rewards.index(source)
        self.takes_environments, self._is_async = toolbox.ask_now(
            "describe_reward", self._source, subject=f"Cannot load reward {name}:"
        )

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        columns = self._function.note_columns(problems)
        self._toolbox.ask_now("score", self._source, columns, subject=f"Reward {self.name}")
        return {}

    async def judge(
        self, group: Group, progress: Progress, environments: Sequence[Environment]
    ) -> Sequence[Verdict]:
        workers, worker = self._toolbox.workers, environments[0].worker
        to_repeat_s = sum(environment.seconds for environment in environments)

        async def send(call: Any, timeout: float) -> Any:
            request = ("score", self._source, call)
            return (await workers.ask(worker, request, timeout + to_repeat_s, self._is_async))[0]

        sessions = [environment.session for environment in environments]
        return await self._function.score_with(send, group, progress, sessions)


def environment_rewards(toolbox: Toolbox) -> list[Weighted]:
    """A term for each class that has `get_reward`, under the class's name, as in TRL."""
    names = dict.fromkeys(filter(None, (d.reward_name for d in toolbox.descriptions.values())))
    return [Weighted(name, StoredVerdict(name)) for name in names]


def in_workers(rewards: Sequence[Weighted], toolbox: Toolbox) -> list[Weighted]:
    """Moves the functions that can take `environments` into the environments' workers."""
    moved = list(rewards)
    for at, term in enumerate(rewards):
        if isinstance(term.reward, UserFunction):
            function = EnvironmentFunction(term.name, term.reward, toolbox)
            moved[at] = replace(term, reward=function) if function.takes_environments else term
    if not any(isinstance(term.reward, StoredVerdict) for term in moved):
        moved.append(Weighted(_NO_REWARD, StoredVerdict(_NO_REWARD)))
    return moved


async def own_verdict(toolbox: Toolbox, environment: Environment, is_async: bool) -> dict[str, Any]:
    """What the environment's `get_reward` gives."""
    try:
        return asdict(await toolbox.ask(environment, ("get_reward", environment.session), is_async))
    except CallError as error:
        return asdict(Verdict(failure=str(error)))
