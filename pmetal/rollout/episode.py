"""A rollout of several turns, which an environment drives with chat requests.

Neither this module nor anything that it imports needs HTTP.
"""

import asyncio
import itertools
import time

from pmetal.config.sections import SamplingSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.ops.noise import key_of
from pmetal.records import Message, Prompt, Turn
from pmetal.server.completer import Complete, Emit, Reply
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatMessage, ChatRequest


class Episode:
    """Answers an environment's requests with the policy, and records the turns for training."""

    def __init__(
        self,
        settings: SamplingSettings,
        max_turns: int,
        renderer: PromptRenderer,
        complete: Complete,
        key: tuple[int, ...],
    ) -> None:
        self.turns: list[Turn] = []
        self.opening: tuple[list[Message], Prompt] | None = None  # the first turn's request
        # It ends with the policy's last turn: what the environment does after that is never sent.
        self.transcript: list[Message] = []
        self.truncated = False
        self.api_error: APIError | None = None  # why a request was last refused
        self.calls: set[asyncio.Task[object]] = set()  # the requests in progress
        self._settings, self._max_turns, self._key = settings, max_turns, key
        self._renderer, self._complete = renderer, complete
        self._last_request: list[Message] = []
        self._turn_lock = asyncio.Lock()
        self._last_reply_time = time.monotonic()

    @property
    def silence_s(self) -> float:
        """Seconds spent waiting for the environment's next request. It is 0 during a turn."""
        return 0.0 if self._turn_lock.locked() else time.monotonic() - self._last_reply_time

    async def respond(self, body: ChatRequest, emit: Emit | None) -> Reply:
        """Samples the next turn, with the trainer's sampling settings, which the loss assumes."""
        settings = self._settings
        async with self._turn_lock:
            number = len(self.turns)
            if number >= self._max_turns:
                message = f"The episode has had {number} turns, the limit of --max-turns."
                raise APIError(400, message, "too_many_turns")
            request = Request(
                await asyncio.to_thread(self._renderer.render, body, self.turns),
                key_of(*self._key, number),
                settings.max_completion_length,
                SamplingParams(settings.temperature, settings.top_k, settings.top_p),
                cache_prefix=number + 1 < self._max_turns,
            )
            try:
                reply = await self._complete(request, body, emit)
            finally:
                self._last_reply_time = time.monotonic()
            self.turns.append(reply.turn)
            messages = body.conversation
            self.opening = self.opening or (messages, request.prompt)
            self.transcript += self._new_messages(messages)
            self.transcript.append(ChatMessage.model_validate(reply.message).for_template())
            self._last_request = messages
            self.truncated |= reply.finish_reason == "length"
            return reply

    def _new_messages(self, messages: list[Message]) -> list[Message]:
        """Returns the messages of a request that the transcript does not have yet.

        Most environments send the previous request, the policy's reply and then what is new. Some
        drop or edit earlier messages, and some start each turn afresh.
        """
        if not self.transcript:
            return messages
        pairs = zip(self._last_request, messages, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        rest = messages[shared:]
        if shared == len(self._last_request):
            return rest[1:] if rest and rest[0]["role"] == "assistant" else rest
        repeats = [n for n, message in enumerate(rest, 1) if message == self.transcript[-1]]
        return rest[max(repeats, default=0) :]
