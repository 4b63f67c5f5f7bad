"""The forms in which models write tool calls, and mlx-lm's parser for each of them.

This is the only module that uses mlx-lm's tool parsers and its private way of choosing one.
They read values with `json.loads` or `ast.literal_eval`, so none runs the model's text as code.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from mlx_lm import tool_parsers
from mlx_lm.tokenizer_utils import _infer_tool_parser

from pmetal.models.chat import Chat
from pmetal.records import Message

FORMAT_NAMES = frozenset(module.name for module in pkgutil.iter_modules(tool_parsers.__path__))
_MISTRAL_CALL_ID = re.compile(r"\[CALL_ID\]\w*(?=\[ARGS\])")


@dataclass(frozen=True)
class ToolFormat:
    """One model family's syntax: the marks around its calls, and the parser for what is between."""

    name: str  # of the module in mlx_lm.tool_parsers
    start: str
    end: str  # empty if the calls run to the end of the reply
    _parse: Callable[[str, Sequence[Message]], Any]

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
        if self.name == "pythonic":  # LFM2 writes its calls before its content
            return f"{self.start}[{', '.join(map(_python_call, functions))}]{self.end}{content}"
        tagged = load_format("json_tools")
        texts = (json.dumps(function, ensure_ascii=False) for function in functions)
        blocks = (f"{tagged.start}\n{text}\n{tagged.end}" for text in texts)
        return "\n".join(filter(None, (content, *blocks)))


def load_format(name: str) -> ToolFormat:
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
        name = _infer_tool_parser(tokenizer) or "json_tools"
    return load_format(name)


def _python_call(function: Message) -> str:
    arguments = function["arguments"]
    if isinstance(arguments, dict):
        arguments = ", ".join(
            f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
            for name, value in arguments.items()
        )
    return f"{function['name']}({arguments})"
