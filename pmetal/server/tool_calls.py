"""Separates a model's reply into its content and its tool calls."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pmetal.models.tool_prompts import CALL_END, CALL_START
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.records import Message
from pmetal.server.schema import check_json
from pmetal.server.streaming import before_any
from pmetal.server.tool_formats import ToolFormat, load_format

_LLAMA_START = "<|python_tag|>"
_LLAMA_SEPARATOR = re.compile(r"[\s;]*")
_FUNCTION_NAME = re.compile(r"[\w.:/-]+")
_QWEN_XML = load_format("qwen3_coder")


@dataclass(frozen=True)
class ParsedToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolCallParser:
    """Finds the tool calls in one reply.

    It reads the model's own format. For every model it also reads Llama 3's bare JSON, and JSON or
    Qwen's XML in `<tool_call>` tags, which pmetal asks for if a template has no place for tools.
    A call that does not parse, or is inside the thinking block, stays in the content, and
    the content has that block in `<think>` tags, whatever marks the model wrote.
    """

    tools: Sequence[Message]
    opens_thinking: bool = False  # the prompt ended inside a thinking block
    format: ToolFormat = _QWEN_XML

    def split(self, text: str, truncated: bool = False) -> tuple[str, list[ParsedToolCall]]:
        """Returns the content and the calls. `truncated` says that a length limit ended `text`."""
        text = self.format.marks.read(text)
        thought, reply = self._split_thinking(text)
        if calls := self._bare_calls(reply):
            return thought.rstrip(), calls

        def take(block: re.Match[str]) -> str:
            start, body, end = filter(lambda group: group is not None, block.groups())
            found = self._tagged_calls(body.strip()) if start == CALL_START else []
            # Some of mlx-lm's parsers accept half a call, which would lose arguments.
            if not found and start == self.format.start and (end or not truncated):
                found = self._format_calls(body)
            calls.extend(found)
            return "" if found else block[0]

        marks = {CALL_START: CALL_END, self.format.start: self.format.end}
        blocks = "|".join(
            rf"({re.escape(start)})(.*?)({re.escape(end) or '(?!)'}|\Z)"
            for start, end in marks.items()
        )
        content = thought + re.sub(blocks, take, reply, flags=re.DOTALL)
        return (content.rstrip(), calls) if calls else (text, [])

    def settled(self, text: str) -> str:
        """Returns the start of an unfinished `text` that is content whatever follows it."""
        marks = self.format.marks
        text = marks.read(before_any(text, marks.signs))
        if not self.tools:
            return text
        thought, reply = self._split_thinking(text)
        if reply.lstrip().startswith(("{", _LLAMA_START)):
            reply = ""
        starts = (CALL_START, self.format.start)
        for start in starts:
            reply = reply.partition(start)[0]
        return (thought + before_any(reply, (*starts, _LLAMA_START))).rstrip()

    def _split_thinking(self, text: str) -> tuple[str, str]:
        """Returns the part of `text` that cannot hold calls, and the rest."""
        if not self.tools:
            return text, ""
        if self.opens_thinking or text.lstrip().startswith(THINK):
            thought, mark, reply = text.partition(END_THINK)
            return thought + mark, reply
        return "", text

    def _tagged_calls(self, body: str) -> list[ParsedToolCall]:
        with contextlib.suppress(Exception):  # mlx-lm converts values by the client's schema
            if body.startswith("<function="):
                return [_as_call(value) for value in _QWEN_XML.parse(body, self.tools)]
            return [_as_call(json.loads(body))]
        return []

    def _format_calls(self, body: str) -> list[ParsedToolCall]:
        with contextlib.suppress(Exception):  # mlx-lm's parsers raise errors of many types
            calls = [_as_call(value) for value in self.format.parse(body, self.tools)]
            if all(_FUNCTION_NAME.fullmatch(c.name) or self._is_offered(c) for c in calls):
                return calls
        return []

    def _bare_calls(self, reply: str) -> list[ParsedToolCall]:
        """Reads Llama's form. It has no tags, so JSON is a call only if its tool was offered."""
        rest, calls = reply.strip().removeprefix(_LLAMA_START).lstrip(), []
        while rest:
            try:
                value, end = json.JSONDecoder().raw_decode(rest)
                calls.append(_as_call(value))
            except (ValueError, RecursionError):
                return []
            rest = _LLAMA_SEPARATOR.sub("", rest[end:], count=1)
        return calls if all(map(self._is_offered, calls)) else []

    def _is_offered(self, call: ParsedToolCall) -> bool:
        return any(tool["function"]["name"] == call.name for tool in self.tools)


def _as_call(value: Any) -> ParsedToolCall:
    """Raises ValueError unless `value` is a call that the client could send back to the server."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("the call has no name")
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    check_json(value["name"])
    check_json(arguments)
    return ParsedToolCall(value["name"], arguments)
