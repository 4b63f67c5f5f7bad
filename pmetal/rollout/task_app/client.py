"""The trainer's HTTP client for a task app.

Messages never quote the app's responses, because a response may repeat the API key.
"""

import asyncio
import json
import logging
import math
import statistics
import time
from typing import Any

import aiohttp

from pmetal.config.trust import KEY_VARIABLES
from pmetal.errors import InputError, RunError
from pmetal.server.addresses import read_key

logger = logging.getLogger(__name__)

KEY_VARIABLE = KEY_VARIABLES["task_url"]
FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 8.0
_HEALTH_S = 30.0
_MAX_RESPONSE_BYTES = 2**26


class Failure(Exception):
    """A call to the app failed. The message continues a sentence that starts with "the app"."""

    def __init__(self, what: str, retryable: bool = True, status: int | None = None) -> None:
        super().__init__(what)
        self.retryable, self.status = retryable, status


async def back_off(attempt: int) -> None:
    await asyncio.sleep(min(_LONGEST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(attempt, 16)))


class AppClient:
    """Calls a task app. Entering it with `async with` checks the app's health and the key."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self._url, self._timeout_s = url, timeout_s
        self._key = read_key(KEY_VARIABLE)
        self._probe_lock = asyncio.Lock()
        self._down_message: str | None = None

    async def __aenter__(self) -> "AppClient":
        self._session = aiohttp.ClientSession(
            headers={"X-API-Key": self._key} if self._key else None,
            timeout=aiohttp.ClientTimeout(),  # no limit, since a rollout includes sampling
            # An app closes idle connections during an update, and a POST on one would fail.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )
        if failure := await self._probe():
            await self._session.close()
            raise InputError(f"The task app at {self._url} {failure}. {self._remedy(failure)}")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def rollout(self, request: dict[str, Any]) -> float:
        """Asks the app to play one episode, and returns its reward."""
        answer = await self._call("POST", "rollout", request)
        if answer.get("aborted"):
            raise Failure("aborted the episode", retryable=False)
        if (reward := _reward(answer)) is None:
            raise Failure("gave no finite reward in metrics.mean_return")
        return reward

    async def wait_until_up(self) -> None:
        """Waits while the app restarts. Raises RunError if it stays down beyond the timeout."""
        async with self._probe_lock:
            deadline, attempt = time.monotonic() + self._timeout_s, 0
            while not self._down_message and (failure := await self._probe()):
                if not attempt:
                    logger.warning("The task app %s. Waiting for it.", failure)
                if time.monotonic() < deadline:
                    await back_off(attempt)
                    attempt += 1
                else:
                    self._down_message = (
                        f"The task app at {self._url} has been down for {self._timeout_s:g} s: "
                        f"it {failure}. Start it again."
                    )
        if self._down_message:
            raise RunError(self._down_message)

    async def _probe(self) -> Failure | None:
        limit = min(_HEALTH_S, self._timeout_s)
        try:
            answer = await asyncio.wait_for(self._call("GET", "health"), limit)
        except TimeoutError:
            return Failure(f"did not answer /health within {limit:g} s")
        except Failure as failure:
            return failure
        return Failure("says that it is not healthy") if answer.get("healthy") is False else None

    async def _call(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        url, content = f"{self._url}/{path}", bytearray()
        try:  # following a redirect would send the key to another address
            async with self._session.request(method, url, json=body, allow_redirects=False) as sent:
                if not 200 <= (status := sent.status) < 300:
                    retryable = status >= 500 or status in (408, 429)
                    raise Failure(f"answered /{path} with status {status}", retryable, status)
                async for chunk in sent.content.iter_any():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise Failure(f"answered /{path} with over {_MAX_RESPONSE_BYTES >> 20} MB")
        except aiohttp.ClientSSLError:
            raise Failure("cannot be reached over TLS with a trusted certificate") from None
        except aiohttp.ClientConnectorError:
            raise Failure("cannot be reached") from None
        except (aiohttp.ClientError, OSError):
            raise Failure(f"broke off its answer to /{path}") from None
        try:
            answer = json.loads(content)
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise Failure(f"answered /{path} with something that is not a JSON object")
        return answer

    def _remedy(self, failure: Failure) -> str:
        if failure.status in (400, 401, 403):
            fault = "is not its key" if self._key else "is not set"
            return f"{KEY_VARIABLE} {fault}: give it the value that the app was started with."
        if failure.status == 503:
            return f"That status means that the app has no key. Start it with {KEY_VARIABLE} set."
        return "Check that it is running and that --task-url is right."


def _reward(answer: dict[str, Any]) -> float | None:
    """Reads the reward from the first of three fields, since real apps omit required ones."""
    metrics = answer.get("metrics")
    if not isinstance(metrics, dict):
        return None
    for name in ("mean_return", "episode_returns", "outcome_score"):
        if (value := metrics.get(name)) not in (None, []):
            values = value if isinstance(value, list) else [value]
            try:
                reward = statistics.fmean(values)
            except (TypeError, ValueError, OverflowError):
                return None
            return reward if math.isfinite(reward) else None
    return None
