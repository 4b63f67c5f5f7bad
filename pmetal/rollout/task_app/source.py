"""Samples groups from a task app. Each problem is a seed, and each completion is an episode."""

import asyncio
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from pmetal.config.sections import SamplingSettings, TaskSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.engine import Engine
from pmetal.engine.sequence import Request
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Completion, Draw, Group, Problem, Prompt, Turn
from pmetal.rollout.episode_source import EpisodeSource
from pmetal.rollout.task_app.addresses import app_url, choose_callback
from pmetal.rollout.task_app.client import AppClient
from pmetal.rollout.task_app.episode_runner import EpisodeResult, EpisodeRunner, Mode
from pmetal.server.addresses import http_url
from pmetal.server.completer import Complete, Emit, MessageCompleter, Reply
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.schema import ReplyOptions

_REMEDY = "See the app's own log, and check --task-env, the seeds and the callback address."


class Seeds(Sequence[Problem]):
    """A range of seeds as problems, which are created on demand because there may be millions."""

    def __init__(self, seeds: range) -> None:
        self._seeds = seeds

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(seed := self._seeds[index], range):
            return Seeds(seed)
        return Problem("", origin=f"seed {seed}", columns={"seed": seed})


class TaskApp:
    """The connection to a task app, and the callback server that the app sends requests to.

    Creating it checks the addresses, the app's health and the key, before any model is loaded.
    """

    def __init__(
        self, settings: TaskSettings, rank: int, ranks: int, stack: contextlib.ExitStack
    ) -> None:
        self.url, self._settings = app_url(settings), settings
        callback = choose_callback(settings, rank, ranks)
        self._client = AppClient(self.url, settings.task_timeout)
        self._listener = stack.enter_context(bind(callback.host, callback.port, "--callback-host"))
        self._callback_url = callback.url or http_url(
            callback.host, self._listener.getsockname()[1]
        )
        self._engine: AsyncEngine | None = None
        self.http = stack.enter_context(HTTPThread())
        self.http.start(self.http.resources.enter_async_context(self._client)).result()

    def listen(self, model: str, chat: Chat, sampling: SamplingSettings) -> None:
        """Starts the callback server."""
        self._chat = chat
        self._runner = EpisodeRunner(
            self._settings, sampling, model, chat, self._client, self._callback_url
        )
        self.http.serve(self._runner.app, self._listener)

    def source(
        self, seeds: range, mode: Mode, group_size: int, engine: Engine, key: int
    ) -> "TaskSource":
        self._engine = self._engine or AsyncEngine(engine)  # training and evaluation share it
        return TaskSource(seeds, mode, self, self._chat, self._engine, group_size, key)

    async def play(
        self, seed: int, mode: Mode, complete: Complete, keys: Sequence[tuple[int, ...]]
    ) -> list[EpisodeResult]:
        return await asyncio.gather(*(self._runner.play(seed, mode, complete, k) for k in keys))

    def preview(self, seed: int) -> tuple[str, list[int]]:
        """Returns a seed's first prompt and its length, by playing an episode of empty replies."""

        async def say_nothing(request: Request, options: ReplyOptions, emit: Emit | None) -> Reply:
            return Reply(
                Turn(request.prompt.ids, (min(self._chat.stop_ids),), (0.0,)), "", [], "stop"
            )

        [outcome] = self.http.start(self.play(seed, "eval", say_nothing, [()])).result()
        if not outcome.episode.opening:
            raise InputError(f"On seed {seed}, {outcome.failure}. {_REMEDY}")
        prompt = outcome.episode.opening[1]
        return prompt.text, [len(prompt.ids)]


class TaskSource(EpisodeSource):
    """Plays a group of episodes on the app for each drawn seed."""

    remedy = _REMEDY

    def __init__(
        self,
        seeds: range,
        mode: Mode,
        app: TaskApp,
        chat: Chat,
        async_engine: AsyncEngine,
        group_size: int,
        key: int,
    ) -> None:
        super().__init__(Seeds(seeds), async_engine, group_size)
        self._seeds, self._app, self._chat = seeds, app, chat
        self._mode, self._key = mode, key
        self._complete = MessageCompleter(chat, async_engine).complete

    def _play(self, draw: Draw, samples: range) -> Future[Group]:
        return self._app.http.start(self._group(draw, samples))

    async def _group(self, draw: Draw, samples: range) -> Group:
        keys = [(self._key, draw.number, sample) for sample in samples]
        outcomes = await self._app.play(self._seeds[draw.index], self._mode, self._complete, keys)
        openings = (outcome.episode.opening for outcome in outcomes)
        messages, prompt = next(filter(None, openings), ([], Prompt((), "")))
        problem = replace(self.problems[draw.index], prompt=messages or "")  # for users' rewards
        return Group(problem, prompt, tuple(map(self._completion, outcomes)), draw)

    def _completion(self, outcome: EpisodeResult) -> Completion:
        episode, transcript = outcome.episode, tuple(outcome.episode.transcript)
        if outcome.failure:
            return Completion((), "", task_failure=outcome.failure, transcript=transcript)
        text = "\n\n".join(self._chat.completion_text(turn.ids) for turn in episode.turns)
        return Completion(
            tuple(episode.turns), text, episode.truncated, outcome.reward, transcript=transcript
        )
