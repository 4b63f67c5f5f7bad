"""A rollout of several turns. Tools in a worker, or a task app, supply what comes between them.

Neither this module nor anything that it imports needs HTTP.
"""

from pmetal.config.sections import SamplingSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.ops.noise import key_of
from pmetal.records import Prompt, Turn
from pmetal.server.completer import Complete, Emit, Reply
from pmetal.server.schema import ReplyOptions


class Episode:
    """Samples the policy's turns, and records them for training."""

    def __init__(
        self,
        settings: SamplingSettings,
        max_turns: int | None,
        complete: Complete,
        key: tuple[int, ...],
    ) -> None:
        self.turns: list[Turn] = []
        self.truncated = False
        self._settings, self._max_turns = settings, max_turns
        self._complete, self._key = complete, key

    @property
    def is_over(self) -> bool:
        return len(self.turns) == self._max_turns

    async def take_turn(
        self, prompt: Prompt, max_tokens: int, options: ReplyOptions, emit: Emit | None = None
    ) -> Reply:
        """Samples the next turn, with the trainer's sampling settings, which the loss assumes."""
        settings, number = self._settings, len(self.turns)
        request = Request(
            prompt,
            key_of(*self._key, number),
            max_tokens,
            SamplingParams(settings.temperature, settings.top_k, settings.top_p),
            cache_prefix=number + 1 != self._max_turns,
        )
        reply = await self._complete(request, options, emit)
        self.turns.append(reply.turn)
        self.truncated |= reply.finish_reason == "length"
        return reply
