"""Tool calls in a model's text, and tools for a chat template that has no place for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_lm.tool_parsers import qwen3_coder

from pmetal.models.tool_prompts import CALL_END, CALL_START
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.records import Message
from pmetal.server.streaming import before_any

_OPEN, _CLOSE, _LLAMA_OPEN = CALL_START, CALL_END, "<|python_tag|>"
_TAGGED = re.compile(rf"{_OPEN}(.*?)(?:{_CLOSE}|\Z)", re.DOTALL)
_BETWEEN = re.compile(r"[\s;]*")


@dataclass(frozen=True)
class ParsedToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolCallParser:
    """Reads Hermes' and Qwen's tagged JSON, Qwen3.5's tagged XML, and Llama's bare JSON.

    What does not parse, and whatever is in the thinking block, stays text.
    """

    tools: Sequence[Message]
    opens_thinking: bool = False

    def split(self, text: str) -> tuple[str, list[ParsedToolCall]]:
        thought, reply = self._after_thinking(text)
        if calls := self._bare(reply):
            return thought.rstrip(), calls

        def take(block: re.Match[str]) -> str:
            call = self._tagged(block[1].strip())
            calls.extend([call] if call else [])
            return "" if call else block[0]

        content = thought + _TAGGED.sub(take, reply)
        return (content.rstrip(), calls) if calls else (text, [])

    def settled(self, text: str) -> str:
        """The beginning of an unfinished `text` that `split` is sure to leave as content."""
        if not self.tools:
            return text
        thought, reply = self._after_thinking(text)
        if reply.lstrip().startswith(("{", _LLAMA_OPEN)):
            reply = ""
        return (thought + before_any(reply.partition(_OPEN)[0], (_OPEN, _LLAMA_OPEN))).rstrip()

    def _after_thinking(self, text: str) -> tuple[str, str]:
        if not self.tools:
            return text, ""
        if not (self.opens_thinking or text.lstrip().startswith(THINK)):
            return "", text
        thought, end, reply = text.partition(END_THINK)
        return thought + end, reply

    def _tagged(self, body: str) -> ParsedToolCall | None:
        try:
            if body.startswith("<function="):
                return _as_call(qwen3_coder.parse_tool_call(body, self.tools))
            return _as_call(json.loads(body))
        except Exception:  # mlx-lm's parser converts the model's text by the client's schema
            return None

    def _bare(self, reply: str) -> list[ParsedToolCall]:
        """With no tags to go by, JSON is a call only if it names a tool that was offered."""
        names = {tool["function"]["name"] for tool in self.tools}
        rest, calls = reply.strip().removeprefix(_LLAMA_OPEN).lstrip(), []
        while rest:
            try:
                value, end = json.JSONDecoder().raw_decode(rest)
                call = _as_call(value)
            except (ValueError, RecursionError):
                return []
            if not call or call.name not in names:
                return []
            calls.append(call)
            rest = _BETWEEN.sub("", rest[end:], count=1)
        return calls


def _as_call(value: Any) -> ParsedToolCall | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return None
    json.dumps([value["name"], arguments], allow_nan=False, ensure_ascii=False).encode()  # or raise
    return ParsedToolCall(value["name"], arguments)
