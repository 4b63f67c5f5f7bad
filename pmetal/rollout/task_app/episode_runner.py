"""Runs episodes on a task app: starts each, serves its chat requests, and retries failures."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from pmetal.config.sections import SamplingSettings, TaskSettings
from pmetal.models.chat import Chat
from pmetal.rollout.task_app.chat_episode import ChatEpisode
from pmetal.rollout.task_app.client import AppClient, Failure, back_off
from pmetal.server import endpoint
from pmetal.server.completer import Complete
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError

Mode = Literal["rl", "eval"]


@dataclass(frozen=True)
class EpisodeResult:
    """A finished episode, with either its reward or the reason that it has none."""

    episode: ChatEpisode
    reward: float | None = None
    failure: str | None = None


class EpisodeRunner:
    """Runs episodes. Its `app` is the callback server, which the task app reaches at `url`."""

    def __init__(
        self,
        settings: TaskSettings,
        sampling: SamplingSettings,
        model: str,
        chat: Chat,
        client: AppClient,
        url: str,
    ) -> None:
        self._settings, self._client, self._url = settings, client, url
        self._sampling, self._model = sampling, model
        self._renderer = PromptRenderer(chat)
        self._slots = asyncio.Semaphore(settings.max_concurrent_rollouts)
        self._episodes: dict[str, ChatEpisode] = {}  # by the secret token in their URL
        self.app = endpoint.application(chat.settings.max_seq_len)
        for ending in ("", "/", "/chat/completions", "/v1/chat/completions"):
            self.app.router.add_post("/episodes/{token}" + ending, self._complete)

    async def play(
        self, seed: int, mode: Mode, complete: Complete, key: tuple[int, ...]
    ) -> EpisodeResult:
        """Plays one episode. Retries use the same random key, so they favour no outcome."""
        attempt = 0
        async with self._slots:
            while True:
                episode = ChatEpisode(
                    self._sampling, self._settings.app_turns, self._renderer, complete, key
                )
                try:
                    return EpisodeResult(episode, await self._attempt(episode, seed, mode))
                except Failure as failure:
                    text, retryable = f"the app {failure}", failure.retryable
                if episode.api_error:  # a retry would be refused too
                    refused = str(episode.api_error).removesuffix(".")
                    text, retryable = (
                        f"{text}, after the trainer refused its request: {refused}",
                        False,
                    )
                is_last = not retryable or attempt == self._settings.task_retries
                if not is_last:
                    await back_off(attempt)
                await self._client.wait_until_up()
                if is_last:
                    return EpisodeResult(episode, failure=text)
                attempt += 1

    async def _attempt(self, episode: ChatEpisode, seed: int, mode: Mode) -> float:
        token, limit = secrets.token_urlsafe(24), self._settings.task_timeout
        self._episodes[token] = episode
        rollout = asyncio.create_task(
            self._client.rollout(self._rollout_request(seed, mode, token))
        )
        try:
            while not rollout.done():
                if episode.silence_s >= limit:
                    raise Failure(f"was silent for {limit:g} s, the limit of --task-timeout")
                await asyncio.wait([rollout], timeout=limit - episode.silence_s)
            reward = rollout.result()
        finally:
            del self._episodes[token]
            for task in (rollout, *episode.calls):
                task.cancel()
        if not episode.turns:
            raise Failure(f"gave a reward without a reply from the policy at {self._url}")
        return reward

    def _rollout_request(self, seed: int, mode: Mode, token: str) -> dict[str, Any]:
        settings, run_id = self._settings, f"{mode}-{seed}-{secrets.token_hex(6)}"
        policy = {
            "model": self._model,
            "inference_url": f"{self._url}/episodes/{token}",
            "trace_correlation_id": run_id,
            "temperature": self._sampling.temperature,
            "max_tokens": self._sampling.max_completion_length,
        }
        return {
            "run_id": run_id,
            "mode": mode,
            "ops": ["agent", "env"] * settings.app_turns,
            "env": {"env_name": settings.task_env, "seed": seed, "config": {}},
            "policy": {"policy_name": "policy", "config": policy},
        }

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if (episode := self._episodes.get(request.match_info["token"])) is None:
            raise APIError(404, "There is no such episode, or it has ended.", "unknown_episode")
        task = asyncio.current_task()
        assert task is not None
        episode.calls.add(task)
        try:
            return await endpoint.complete(request, self._model, episode.respond)
        except APIError as api_error:
            episode.api_error = api_error
            raise
        finally:
            episode.calls.remove(task)
