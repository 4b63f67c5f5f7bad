"""Samples the reply to a chat request, and turns its tokens into content and tool calls."""

import asyncio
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
from pmetal.server.schema import ReplyOptions
from pmetal.server.streaming import StreamedText
from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser
from pmetal.server.tool_formats import detect_format

Emit = Callable[[str], Awaitable[None]]  # takes the next piece of a streamed reply's content


@dataclass(frozen=True)
class Reply:
    """The assistant's reply, both as sampled tokens and as the fields of an OpenAI message."""

    turn: Turn  # if a stop string ended the reply, this includes the token that completed it
    content: str
    tool_calls: list[Message]
    finish_reason: Literal["stop", "length", "tool_calls"]

    @property
    def message(self) -> Message:
        """The assistant message that the client receives."""
        if not self.tool_calls:
            return {"role": "assistant", "content": self.content}
        return {"role": "assistant", "content": self.content or None, "tool_calls": self.tool_calls}


Complete = Callable[[Request, ReplyOptions, Emit | None], Awaitable[Reply]]


class MessageCompleter:
    """Decodes and parses replies on the event loop, so the engine's thread handles only tokens."""

    def __init__(self, chat: Chat, async_engine: AsyncEngine) -> None:
        self._chat, self._engine, self._format = chat, async_engine, detect_format(chat)

    async def complete(self, request: Request, options: ReplyOptions, emit: Emit | None) -> Reply:
        """Samples a reply. If `emit` is given, it receives the content as that is generated."""
        parser = ToolCallParser(options.tools, request.prompt.opens_thinking, self._format)
        streamed = StreamedText(self._chat.decode, options.stop)
        eager = bool(emit or options.stop)
        sampled: list[tuple[int, float]] = []
        sent = 0
        async with contextlib.aclosing(self._engine.sample(request, eager)) as tokens:
            async for token, logprob in tokens:
                sampled.append((token, logprob))
                if eager:
                    streamed.add(token)
                if streamed.is_stopped:
                    break
                if emit and (piece := parser.settled(streamed.settled)[sent:]):
                    sent += len(piece)
                    await emit(piece)

        ids, logprobs = zip(*sampled, strict=True)
        text = streamed.finish() if eager else self._chat.decode(ids)
        has_ended = streamed.is_stopped or ids[-1] in self._chat.stop_ids
        content, calls = await asyncio.to_thread(parser.split, text, not has_ended)
        if emit and content[sent:]:
            await emit(content[sent:])
        key = key_of(request.key, request.prompt.ids, ids)
        numbered = enumerate(calls if options.parallel_calls else calls[:1], options.earlier_calls)
        return Reply(
            Turn(request.prompt.ids, ids, logprobs),
            content,
            [self._tool_call(call, key, number) for number, call in numbered],
            ("tool_calls" if calls else "stop") if has_ended else "length",
        )

    def _tool_call(self, call: ParsedToolCall, key: int, number: int) -> Message:
        """Returns the conversation's call of this number, in OpenAI's form.

        A template may put the id in the next prompt, so a seeded run needs ids that repeat. The id
        is a hash of the seed and the tokens, cut to the nine characters that Mistral requires.
        """
        call_id = self._format.call_id(call.name, number) or f"{key_of(key, number):016x}"[:9]
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": call_id, "type": "function", "function": function}
