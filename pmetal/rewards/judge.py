"""The `judge` reward: a grade from 0 to 1, by a model behind an OpenAI-compatible endpoint."""

import asyncio
import contextlib
import json
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from pmetal.config.sections import RewardSettings
from pmetal.config.trust import KEY_VARIABLES
from pmetal.data.conversation import text_of
from pmetal.errors import InputError
from pmetal.masking import MASK, mask_secrets
from pmetal.records import Completion, Group, Message, Problem
from pmetal.rewards.judge_text import DEFAULT_RUBRIC, judge_messages, read_grade
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.tasks.replies import reply_of

KEY_VARIABLE = KEY_VARIABLES["judge_url"]
FIRST_PAUSE_S = 0.25
_ATTEMPTS = 8
_CONCURRENCY = 8
_LARGEST_ANSWER = 2**22  # bytes


class JudgeError(Exception):
    """A call gave no grade. The message continues a sentence that starts with "the judge"."""

    def __init__(self, what: str, pause: float | None = None) -> None:
        super().__init__(what)
        self.pause = pause  # the least wait before another attempt, or None if that is pointless


class Judge(Reward):
    def __init__(self, settings: RewardSettings) -> None:
        self._url, self._timeout = _endpoint(settings.judge_url), settings.reward_timeout
        self._rubric = _read_rubric(settings.judge_rubric)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that no HTTP header can carry.")
        self._options: dict[str, Any] = {"temperature": 0}
        self._options |= {"model": settings.judge_model} if settings.judge_model else {}
        self._slots = asyncio.Semaphore(settings.reward_concurrency or _CONCURRENCY)
        self._certificates = httpx.create_ssl_context()
        self._is_known_to_work = False

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        if not self._is_known_to_work:
            try:
                await self._grade(problems[0], problems[0].gold or "I do not know.")
            except JudgeError as error:
                raise InputError(
                    f"In a trial call, the judge at {self._url} {error}. Check --judge-url, "
                    f"--judge-model, --judge-rubric and {KEY_VARIABLE}."
                ) from None
        self._is_known_to_work = True
        return {}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return await asyncio.gather(*(self._verdict(each, group) for each in group.completions))

    async def _verdict(self, completion: Completion, group: Group) -> Verdict:
        if not (reply := (reply_of(completion, group) or "").strip()):
            return Verdict(0.0)
        try:
            return Verdict(await self._grade(group.problem, reply))
        except JudgeError as error:
            return Verdict(failure=f"the judge {error}")

    async def _grade(self, problem: Problem, reply: str) -> float:
        async with self._slots:  # a call keeps its slot while it waits, which eases the load
            answer = await self._ask(judge_messages(self._rubric, problem, reply))
        if (grade := read_grade(answer)) is None:
            raise JudgeError(f"gave no grade from 0 to 1: {self._masked(answer)[-200:]!r}")
        return grade

    async def _ask(self, messages: list[Message]) -> str:
        """Backs off exponentially, with jitter, for as long as --reward-timeout allows."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._timeout
        attempt = 0
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    return await self._post(messages)
            except TimeoutError:
                raise JudgeError(f"timed out after {self._timeout:g} s") from None
            except JudgeError as error:
                backoff = FIRST_PAUSE_S * 2**attempt * random.SystemRandom().uniform(0.5, 1)
                pause = max(error.pause or 0, backoff)
                attempt += 1
                if error.pause is None or attempt == _ATTEMPTS or clock() + pause > deadline:
                    raise
                await asyncio.sleep(pause)

    async def _post(self, messages: list[Message]) -> str:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        body, content = {"messages": messages, **self._options}, b""
        # No redirect is followed, and only TLS goes through a proxy, so nobody else sees the key.
        uses_proxy = self._url.startswith("https")
        client = httpx.AsyncClient(verify=self._certificates, timeout=None, trust_env=uses_proxy)
        try:
            async with client, client.stream("POST", self._url, json=body, headers=headers) as sent:
                async for chunk in sent.aiter_bytes():
                    if len(content := content + chunk) > _LARGEST_ANSWER:
                        raise JudgeError(f"answered with over {_LARGEST_ANSWER >> 20} MiB")
        except httpx.HTTPError as error:
            pause = 0.0 if self._is_known_to_work else None
            raise JudgeError(f"cannot be reached ({type(error).__name__})", pause) from None
        text, status = content.decode(errors="replace"), sent.status_code
        if status == 400 and "temperature" in text and "temperature" in body:
            self._options.pop("temperature", None)  # OpenAI's reasoning models refuse one
            return await self._post(messages)
        if not sent.is_success:
            pause = _retry_after(sent) if status in (408, 429) or status >= 500 else None
            raise JudgeError(f"answered with status {status}: {self._masked(text)[:200]!r}", pause)
        try:
            choice = json.loads(text)["choices"][0]
            answer = text_of(choice["message"]["content"] or "")
            if choice.get("finish_reason") == "length":  # 0.75 may have been cut to 0
                raise JudgeError("was cut off at its server's token limit")
        except (ValueError, LookupError, TypeError, RecursionError):
            raise JudgeError("answered with what is not a chat completion") from None
        return answer

    def _masked(self, text: str) -> str:
        """A server may repeat the key in what it answers."""
        return mask_secrets(text.replace(self._key, MASK) if self._key else text)


def _endpoint(url: str | None) -> str:
    if not url:
        raise InputError("--reward judge needs --judge-url, such as http://127.0.0.1:8080/v1.")
    if any(mark in url for mark in "@?#"):  # the message omits it, as it may hold a secret
        raise InputError(
            "--judge-url cannot have a password or a query, since it is saved in config.toml. "
            f"The key goes in {KEY_VARIABLE}."
        )
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        parts = urlsplit(url := url.strip().rstrip("/"))
        if parts.scheme in ("http", "https") and httpx.URL(url).host and parts.port != 0:
            base = url.removesuffix("/chat/completions") if parts.path else f"{url}/v1"
            return f"{base}/chat/completions"
    raise InputError(f"--judge-url {url} is not an address. Write it as http://HOST:PORT/v1.")


def _read_rubric(path: str | None) -> str:
    if path is None:
        return DEFAULT_RUBRIC
    try:
        content = Path(path).read_bytes()
        rubric = content.decode(json.detect_encoding(content)).strip()
    except OSError as error:
        raise InputError(
            f"Cannot read --judge-rubric {path}: {error.strerror}. Name a file."
        ) from None
    except UnicodeError:
        rubric = ""
    if not rubric or rubric.startswith("{\\rtf"):
        raise InputError(f"--judge-rubric {path} has no plain text. Save the rubric as UTF-8 text.")
    return rubric


def _retry_after(response: httpx.Response) -> float:
    try:
        return max(0.0, float(response.headers.get("retry-after", 0)))
    except ValueError:  # it may be a date
        return 0.0
