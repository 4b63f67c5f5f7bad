"""The forms in which models write tool calls, and a parser for each: mlx-lm's, where it has one.

This is the only module that uses mlx-lm's tool parsers and its private way of choosing one.
Values are read with `json.loads` or `ast.literal_eval`, so none runs the model's text as code.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from mlx_lm import tool_parsers
from mlx_lm.tokenizer_utils import _infer_tool_parser

from pmetal.models.chat import Chat
from pmetal.models.thinking_marks import TAGS, ThinkingMarks
from pmetal.models.tool_prompts import (
    LIST_START,
    PYTHON_END,
    PYTHON_START,
    write_python,
    write_tagged,
)
from pmetal.records import Message
from pmetal.server.python_calls import parse_python_calls

_MISTRAL_CALL_ID = re.compile(r"\[CALL_ID\]\w*(?=\[ARGS\])")


@dataclass(frozen=True)
class ToolFormat:
    """One model family's syntax: the marks around its calls, and the parser for what is between."""

    name: str  # in mlx_lm.tool_parsers, for those that are there
    start: str
    end: str  # empty if the calls run to the end of the reply
    _parse: Callable[[str, Sequence[Message]], Any]
    marks: ThinkingMarks = TAGS  # around the thinking, in which no call counts

    def parse(self, text: str, tools: Sequence[Message]) -> list[Any]:
        """Returns the calls in the text between the marks. Bad text may raise any exception."""
        if self.name == "mistral":  # mlx-lm would take the id for the function's name
            text = _MISTRAL_CALL_ID.sub("", text)
        parsed = self._parse(text, tools)
        return parsed if isinstance(parsed, list) else [parsed]

    def call_id(self, function: str, number: int) -> str | None:
        """Returns the id that a conversation's call must have, if the format prescribes one."""
        return f"functions.{function}:{number}" if self.name == "kimi_k2" else None

    def write(self, content: str, functions: Sequence[Message]) -> str:
        """Returns `content` with the calls in it, for a template that leaves out `tool_calls`."""
        return (write_python if self.name == "pythonic" else write_tagged)(content, functions)


_FUNCTION_CALLS = "<function_calls>"
_OWN_FORMATS = (
    # LFM2's. mlx-lm's parser would run a call without the arguments that it cannot read.
    ToolFormat("pythonic", PYTHON_START, PYTHON_END, parse_python_calls),
    ToolFormat(
        "python_lines", _FUNCTION_CALLS, "</function_calls>", parse_python_calls
    ),  # OLMo 3's
    # Granite 3's, which has no end mark, and Phi-4-mini's.
    ToolFormat("json_list", LIST_START, "<|/tool_call|>", lambda text, _: json.loads(text)),
)
FORMAT_NAMES = frozenset(
    [
        *(m.name for m in pkgutil.iter_modules(tool_parsers.__path__)),
        *(f.name for f in _OWN_FORMATS),
    ]
)


def load_format(name: str) -> ToolFormat:
    if own := next((form for form in _OWN_FORMATS if form.name == name), None):
        return own
    module = importlib.import_module(f"{tool_parsers.__name__}.{name}")
    return ToolFormat(name, module.tool_call_start, module.tool_call_end, module.parse_tool_call)


def detect_format(chat: Chat) -> ToolFormat:
    """Chooses the format as mlx-lm does, but from the template in use. The default is Hermes'."""
    name = str(chat.tokenizer.init_kwargs.get("tool_parser_type"))
    if name not in FORMAT_NAMES:  # a model's files never choose any other module to import
        source = chat.template_source
        if isinstance(source, dict):
            source = source.get("tool_use") or source.get("default", "")
        tokenizer = SimpleNamespace(chat_template=source, get_vocab=chat.tokenizer.get_vocab)
        name = _infer_tool_parser(tokenizer) or _other_format(source, chat)
    return replace(load_format(name), marks=chat.marks)


def _other_format(source: str, chat: Chat) -> str:
    if _FUNCTION_CALLS in source:
        return "python_lines"
    return "json_list" if LIST_START in chat.tokenizer.get_added_vocab() else "json_tools"
