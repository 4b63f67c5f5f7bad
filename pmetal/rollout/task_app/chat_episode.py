"""An episode that an app drives with chat requests, each of which holds a whole conversation."""

import asyncio
import itertools
import time

from pmetal.config.sections import SamplingSettings
from pmetal.records import Message, Prompt
from pmetal.rollout.episode import Episode
from pmetal.server.completer import Complete, Emit, Reply
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatMessage, ChatRequest


class ChatEpisode(Episode):
    """Answers an app's requests with the policy, and pieces their conversation together."""

    def __init__(
        self,
        settings: SamplingSettings,
        max_turns: int,
        renderer: PromptRenderer,
        complete: Complete,
        key: tuple[int, ...],
    ) -> None:
        super().__init__(settings, max_turns, complete, key)
        self.opening: tuple[list[Message], Prompt] | None = None  # the first turn's request
        # It ends with the policy's last turn: what the app does after that is never sent.
        self.transcript: list[Message] = []
        self.api_error: APIError | None = None  # why a request was last refused
        self.calls: set[asyncio.Task[object]] = set()  # the requests in progress
        self._renderer = renderer
        self._last_request: list[Message] = []
        self._turn_lock = asyncio.Lock()
        self._last_reply_time = time.monotonic()

    @property
    def silence_s(self) -> float:
        """Seconds spent waiting for the app's next request. It is 0 during a turn."""
        return 0.0 if self._turn_lock.locked() else time.monotonic() - self._last_reply_time

    async def respond(self, body: ChatRequest, emit: Emit | None) -> Reply:
        async with self._turn_lock:
            if self.is_over:
                message = f"The episode has had {len(self.turns)} turns, the limit of --max-turns."
                raise APIError(400, message, "too_many_turns")
            if body.images:
                message = "Only a dataset's rows can carry images in training. Send text alone."
                raise APIError(400, message, "invalid_value", "messages")
            prompt = await asyncio.to_thread(self._renderer.render, body, self.turns)
            limit = self._settings.max_completion_length
            try:
                reply = await self.take_turn(prompt, limit, body.reply_options, emit)
            finally:
                self._last_reply_time = time.monotonic()
            messages = body.conversation
            self.opening = self.opening or (messages, prompt)
            self.transcript += self._new_messages(messages)
            self.transcript.append(ChatMessage.model_validate(reply.message).for_template())
            self._last_request = messages
            return reply

    def _new_messages(self, messages: list[Message]) -> list[Message]:
        """Returns the messages of a request that the transcript does not have yet.

        Most apps send the previous request, the policy's reply and then what is new. Some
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
