"""Samples one reply, and makes a message of its tokens."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.sequence import Request
from pmetal.models.chat import Chat
from pmetal.ops.noise import key_of
from pmetal.records import Message, Turn
from pmetal.server.schema import ChatRequest
from pmetal.server.streaming import StreamedText
from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser

Emit = Callable[[str], Awaitable[None]]  # takes the next piece of a streamed reply's content


@dataclass(frozen=True)
class Reply:
    turn: Turn  # up to the token that completed a stop string, if one ended it
    content: str
    tool_calls: list[Message]
    finish_reason: Literal["stop", "length", "tool_calls"]


Complete = Callable[[Request, ChatRequest, Emit | None], Awaitable[Reply]]


class MessageCompleter:
    """Runs on the HTTP thread, so that the engine's has only tokens to deal with."""

    def __init__(self, chat: Chat, async_engine: AsyncEngine) -> None:
        self._chat, self._relay = chat, async_engine

    async def complete(self, request: Request, body: ChatRequest, emit: Emit | None) -> Reply:
        reader = ToolCallParser(body.offered_tools, request.prompt.opens_thinking)
        growing = StreamedText(self._chat.decode, body.stop or ())
        eager = bool(emit or body.stop)
        sampled: list[tuple[int, float]] = []
        sent = 0
        async with contextlib.aclosing(self._relay.sample(request, eager)) as tokens:
            async for token, logprob in tokens:
                sampled.append((token, logprob))
                if eager:
                    growing.add(token)
                if growing.is_stopped:
                    break
                if emit and (piece := reader.settled(growing.settled)[sent:]):
                    sent += len(piece)
                    await emit(piece)

        ids, logprobs = zip(*sampled, strict=True)
        content, calls = reader.split(growing.finish() if eager else self._chat.decode(ids))
        if emit and content[sent:]:
            await emit(content[sent:])
        has_ended = growing.is_stopped or ids[-1] in self._chat.stop_ids
        return Reply(
            Turn(request.prompt.ids, ids, logprobs),
            content,
            [_as_message(call, key_of(request.key, "call", n)) for n, call in enumerate(calls)],
            ("tool_calls" if calls else "stop") if has_ended else "length",
        )


def _as_message(call: ParsedToolCall, key: int) -> Message:
    """A template may show the id, so it is keyed like the noise. Mistral's wants nine letters."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"{key:016x}"[:9], "type": "function", "function": function}
