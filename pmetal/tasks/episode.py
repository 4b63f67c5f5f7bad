"""One try at one seed, as the app's calls to the chat endpoint build it up."""

import asyncio
import time

from pmetal.config.commands import GrpoSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.ops.noise import key_of
from pmetal.records import Message, Prompt, Turn
from pmetal.tasks.prompts import Prompter
from pmetal.tasks.schema import ChatRequest, Refusal
from pmetal.tasks.writer import Emit, Reply, Write


class Episode:
    def __init__(
        self, settings: GrpoSettings, prompter: Prompter, write: Write, key: tuple[int, ...]
    ) -> None:
        self.turns: list[Turn] = []
        self.opening: tuple[list[Message], Prompt] | None = None  # of the first turn
        self.truncated = False
        self.refusal: Refusal | None = None  # the latest of the app's calls that was refused
        self.calls: set[asyncio.Task[object]] = set()  # under way
        self._settings, self._prompter, self._write, self._key = settings, prompter, write, key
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
            if number >= settings.max_turns:
                message = f"The episode has had its {number} turns, which is --max-turns."
                raise Refusal(400, message, "too_many_turns")
            request = Request(
                self._prompter.render(body, self.turns),
                key_of(*self._key, number),
                settings.max_completion_length,
                SamplingParams(settings.temperature, settings.top_k, settings.top_p),
                cache_prefix=number + 1 < settings.max_turns,
            )
            try:
                reply = await self._write(request, body, emit)
            finally:
                self._heard = time.monotonic()
            self.turns.append(reply.turn)
            self.opening = self.opening or (body.conversation, request.prompt)
            self.truncated |= reply.finish_reason == "length"
            return reply
