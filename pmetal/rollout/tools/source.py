"""Samples groups of episodes in which the policy calls tools, for a dataset's rows."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace

from pmetal.config.sections import EpisodeSettings, SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.engine import Engine
from pmetal.engine.sequence import Request
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.ops.noise import key_of
from pmetal.records import Completion, Draw, Group, Problem, Prompt
from pmetal.rewards.reward import Progress
from pmetal.rewards.worker import CallError
from pmetal.rollout.episode import Episode
from pmetal.rollout.episode_source import EpisodeSource
from pmetal.rollout.tools.rewards import EnvironmentFunction, own_verdict
from pmetal.rollout.tools.rounds import Rounds
from pmetal.rollout.tools.tool_episode import ToolEpisode, opening
from pmetal.rollout.tools.toolbox import Environment, Toolbox
from pmetal.server.completer import Emit, MessageCompleter, Reply
from pmetal.server.schema import ReplyOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolTask:
    """What a run's episodes have in common, in training and in evaluation."""

    toolbox: Toolbox
    chat: Chat
    sampling: SamplingSettings
    limits: EpisodeSettings
    functions: Sequence[EnvironmentFunction]
    total_steps: int


class ToolSource(EpisodeSource):
    remedy = "Fix the environment, or the rows."

    def __init__(
        self, problems: Sequence[Problem], task: ToolTask, engine: Engine, group_size: int, key: int
    ) -> None:
        super().__init__(problems, AsyncEngine(engine), group_size)
        self._task, self._toolbox, self._key = task, task.toolbox, key
        self._completer = MessageCompleter(task.chat, self._async_engine)
        self._wait_s = task.toolbox.settings.tool_wait
        self._rounds = Rounds(lambda: self._toolbox.workers.longest_call_s >= self._wait_s)
        self._queue: deque[tuple[Draw, range]] = deque()
        self._has_warned = False

    def start(self, draw: Draw, samples: range) -> None:
        self._queue.append((draw, samples))

    def advance(self) -> list[Group]:
        """Groups start and end only between rounds, so that this too is independent of timing."""
        if self._wait_s and self.engine.busy:
            self._async_engine.work()
            return []
        most = max(1, self._task.limits.max_concurrent_rollouts // self.group_size)
        while self._queue and len(self._open) < most:
            super().start(*self._queue.popleft())
        if not self._wait_s:
            return super().advance()
        self._toolbox.loop.start(self._rounds.settle()).result()
        if groups := self._finished():
            return groups
        if self._toolbox.loop.start(self._rounds.release()).result():
            self._async_engine.work()
        return []

    def _play(self, draw: Draw, samples: range) -> Future[Group]:
        return self._toolbox.loop.start(self._group(draw, samples, self.engine.policy_version))

    async def _group(self, draw: Draw, samples: range, policy_version: int) -> Group:
        problem, unfinished = self.problems[draw.index], len(samples)
        environments = self._reserve(problem, draw, len(samples))
        self._rounds.add(len(samples))
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self._rounds.add(-1))

        async def play(
            number: int, environment: Environment | None
        ) -> tuple[Prompt | None, Completion]:
            nonlocal unfinished
            try:
                return await self._episode(problem, environment, (draw.number, number))
            finally:
                if unfinished := unfinished - 1:  # the last one counts until the group is scored
                    self._rounds.add(-1)

        prompts, completions = zip(
            *await asyncio.gather(*map(play, samples, environments)), strict=True
        )
        group = Group(problem, next(filter(None, prompts), Prompt((), "")), completions, draw)
        if held := list(filter(None, environments)):
            group = await self._judged(group, held, policy_version)
            await asyncio.gather(*map(self._toolbox.forget, held))
        return group

    def _reserve(self, problem: Problem, draw: Draw, count: int) -> Sequence[Environment | None]:
        """A group's environments share a seed, so that a random `reset` sets them one problem.

        They share a worker if a reward function is to be given them all.
        """
        if not self._toolbox.has_environments:
            return [None] * count
        workers, seed = self._toolbox.workers, key_of(self._key, draw.number, "reset")
        shared = workers.least_loaded() if self._task.functions else None
        return [
            self._toolbox.reserve(shared or workers.least_loaded(), problem, seed)
            for _ in range(count)
        ]

    async def _episode(
        self, problem: Problem, environment: Environment | None, numbers: tuple[int, int]
    ) -> tuple[Prompt | None, Completion]:
        task, key = self._task, (self._key, *numbers)
        episode = Episode(task.sampling, task.limits.max_turns, self._complete, key)
        played = ToolEpisode(episode, task.chat, self._toolbox, environment, key_of(*key, "tools"))
        try:
            observation = await self._toolbox.reset(environment) if environment else ""
            problem, prompt = await asyncio.to_thread(opening, task.chat, problem, observation)
            room = self.engine.scheduler.budget.max_model_len - len(prompt.ids)
            limit = min(task.sampling.max_completion_length, room)
            completion = await played.play(problem, prompt, limit)
        except CallError as error:
            return None, Completion((), "", task_failure=f"the environment failed: {error}")
        except InputError as error:
            if not environment:
                raise
            return None, Completion((), "", task_failure=str(error))
        if played.lost_results and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "An episode of %s ended early, since a tool's result did not fit. "
                "--max-completion-length %d covers all turns and results.",
                *(problem.origin, task.sampling.max_completion_length),
            )
        return prompt, completion

    async def _complete(self, request: Request, options: ReplyOptions, emit: Emit | None) -> Reply:
        if self._wait_s:
            await self._rounds.next(request.key)
        return await self._completer.complete(request, options, emit)

    async def _judged(
        self, group: Group, environments: Sequence[Environment], policy_version: int
    ) -> Group:
        """The group, with the verdicts of the rewards that read its environments."""
        played = {n: c for n, c in enumerate(group.completions) if c.tool_use}
        if not played:
            return group
        held, verdicts = [environments[n] for n in played], {}
        progress = Progress(policy_version + 1, self._task.total_steps)
        for function in self._task.functions:
            own = replace(group, completions=tuple(played.values()))
            verdicts[function.name] = list(map(asdict, await function.judge(own, progress, held)))
        if (described := self._toolbox.description(group.problem)).reward_name:
            asking = (own_verdict(self._toolbox, one, described.has_async_reward) for one in held)
            verdicts[described.reward_name] = await asyncio.gather(*asking)
        completions = list(group.completions)
        for at, (number, completion) in enumerate(played.items()):
            assert completion.tool_use
            stored = {name: values[at] for name, values in verdicts.items()}
            use = replace(completion.tool_use, verdicts=stored)
            completions[number] = replace(completion, tool_use=use)
        return replace(group, completions=tuple(completions))
