"""One try at one seed, as the app's calls to the chat endpoint build it up."""

import asyncio
import time

from pmetal.config.sections import SamplingSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.ops.noise import key_of
from pmetal.records import Message, Prompt, Turn
from pmetal.server.completer import Complete, Emit, Reply
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatRequest


class Episode:
    def __init__(
        self,
        settings: SamplingSettings,
        max_turns: int,
        renderer: PromptRenderer,
        complete: Complete,
        key: tuple[int, ...],
    ) -> None:
        self.turns: list[Turn] = []
        self.opening: tuple[list[Message], Prompt] | None = None  # of the first turn
        self.truncated = False
        self.api_error: APIError | None = None  # the latest of the app's calls that was refused
        self.calls: set[asyncio.Task[object]] = set()  # under way
        self._settings, self._renderer, self._complete_message, self._key = (
            settings,
            renderer,
            complete,
            key,
        )
        self._max_turns = max_turns
        self._one_turn = asyncio.Lock()
        self._heard = time.monotonic()

    @property
    def silence_s(self) -> float:
        """How long the app has been keeping us waiting. Time spent sampling is not its fault."""
        return 0.0 if self._one_turn.locked() else time.monotonic() - self._heard

    async def respond(self, body: ChatRequest, emit: Emit | None) -> Reply:
        """The app's sampling settings are ignored: the loss assumes the trainer's."""
        settings = self._settings
        async with self._one_turn:
            number = len(self.turns)
            if number >= self._max_turns:
                message = f"The episode has had its {number} turns, which is --max-turns."
                raise APIError(400, message, "too_many_turns")
            request = Request(
                self._renderer.render(body, self.turns),
                key_of(*self._key, number),
                settings.max_completion_length,
                SamplingParams(settings.temperature, settings.top_k, settings.top_p),
                cache_prefix=number + 1 < self._max_turns,
            )
            try:
                reply = await self._complete_message(request, body, emit)
            finally:
                self._heard = time.monotonic()
            self.turns.append(reply.turn)
            self.opening = self.opening or (body.conversation, request.prompt)
            self.truncated |= reply.finish_reason == "length"
            return reply
