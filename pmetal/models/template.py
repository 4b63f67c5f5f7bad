"""Wraps a chat template, and detects how it treats system prompts, thinking, tools and replies."""

import copy
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.models.hub import read_optional
from pmetal.models.messages import add_to_system, as_parts, fold_system, joined
from pmetal.models.thinking_marks import TAGS, marks_of_template
from pmetal.models.tool_prompts import (
    CallWriter,
    calls_as_text,
    describe,
    own_writer,
    spell_out,
    write_tagged,
)
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.records import Message

RAW = "{{ messages | map(attribute='content') | join('\n\n') }}"
# For a base model with no template. Without "Assistant:", it would continue the question.
TRANSCRIPT = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | capitalize + ': ' }}"
    "{{ m.content + '\n\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Replaces the `strftime_now` of transformers, which reads the clock. It is a macro because
# transformers gives a template only plain data. Jinja drops the final line break.
_STRFTIME_NOW = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in date_codes.items() %}{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}\n"
)
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuUwWxXyYzZ", "-d", "-m", "%")]
_SYSTEM: Message = {"role": "system", "content": "SYSTEM0"}
_USER: Message = {"role": "user", "content": "USER0"}
_REPLY: Message = {"role": "assistant", "content": "REPLY0"}
_TOOL: Message = {
    "name": "TOOL0",
    "parameters": {"type": "object", "properties": {}, "required": []},
}
_CALLS: list[Message] = [  # Mistral's template needs an id of nine characters
    {
        "id": f"call{n:05}",
        "type": "function",
        "function": {"name": f"CALL{n}", "arguments": {"a": f"CALL{n}"}},
    }
    for n in range(2)
]


def own_source(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """The model's own chat template, or several by name. None if it has none that is usable.

    A vision model's template is its processor's. That of a base vision model may know no roles.
    """
    own = tokenizer.chat_template
    if "vision_config" not in read_optional(folder, "config.json"):
        return own or read_optional(folder, "chat_template.json").get("chat_template")
    source = read_optional(folder, "chat_template.json").get("chat_template") or own
    return source if "role" in str(source) else None


def with_thinking_switch(source: str | dict[str, str]) -> str | dict[str, str]:
    """Adds `enable_thinking` to a template that has thinking marks but no way to turn it off.

    With thinking off, the prompt then ends in an empty block, as Qwen3's does. The switch is in the
    template's text so that an export prompts the model as training did.
    """
    marks = marks_of_template(source)
    if marks is TAGS or not isinstance(source, str) or "enable_thinking" in source:
        return source
    return (
        f"{source}{{%- if add_generation_prompt and enable_thinking is false %}}"
        f"{{{{ {marks.empty!r} }}}}{{% endif %}}"
    )


def read_source(path: str) -> str:
    """Reads the template file that --chat-template names."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. "
            "--chat-template takes a Jinja file in UTF-8, or none."
        ) from None


class Template:
    """A Jinja chat template. Its behaviour is detected by rendering short conversations."""

    def __init__(
        self, tokenizer: Any, source: str | dict[str, str], thinks: bool, today: date
    ) -> None:
        self._date_codes = {code: today.strftime(code) for code in _DATE_CODES}
        self._tokenizer, self._source, self._thinks = tokenizer, source, thinks
        self.marks = marks_of_template(source)
        self._takes_system, self._wants_parts = True, False
        if "USER0" not in self._try([_USER]):
            self._wants_parts = True  # as vision models' templates do
            if "USER0" not in self.render([_USER]):
                raise InputError(
                    "The chat template leaves out the user's message. "
                    "Give --chat-template a Jinja file that loops over `messages`, or none."
                )
        with_system = self._try([_SYSTEM, _USER])
        self._takes_system = "SYSTEM0" in with_system and "USER0" in with_system
        self._takes_system &= not self._needs_own_system(with_system)
        self.sample = self.render([_SYSTEM, _USER])
        # The text that closes an assistant message, at the end of a conversation and within it.
        self.after_reply = self._try([_USER, _REPLY], reply=False).partition("REPLY0")[2]
        self.after_earlier_reply = self._try([_USER, _REPLY, _USER]).partition("REPLY0")[2]
        thought = _REPLY | {"content": [{"type": "thinking", "thinking": "THOUGHT0"}]}
        self._thinks_in_parts = f"{self.marks.start}THOUGHT0" in self._try([_USER, thought, _USER])
        self._detect_tools()

    def fit(
        self, messages: list[Message], tools: Sequence[Message]
    ) -> tuple[list[Message], list[Message]]:
        """Rewrites the thinking, tools and calls that the template would refuse or leave out."""
        if self.marks is not TAGS:
            messages = [self._with_thought(m) if m["role"] == "assistant" else m for m in messages]
        if not self.takes_tools:
            return spell_out(add_to_system(messages, describe(tools)) if tools else messages), []
        if self.write_calls:
            messages = [calls_as_text(message, self.write_calls) for message in messages]
        if self._drops_later_calls and any(len(m.get("tool_calls") or ()) > 1 for m in messages):
            raise InputError(
                "The chat template takes one tool call in a message. Give each call its own "
                "message, followed by its result."
            )
        return messages, list(map(_described, tools) if self._needs_descriptions else tools)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, reply: bool = True
    ) -> str:
        """Renders a conversation. With `reply`, the text ends with the generation prompt."""
        if not self._takes_system:
            messages = fold_system(messages)
        if self._wants_parts:
            messages = [m | {"content": as_parts(m["content"])} for m in messages]
        source = self._source
        if isinstance(source, dict):
            source = (tools and source.get("tool_use")) or source.get("default", "")
        dated = {}
        if "strftime_now" in source:
            source, dated = _STRFTIME_NOW + source, {"date_codes": self._date_codes}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=self._thinks,
                thinking=self._thinks,  # Granite 3's name for it
                **dated,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"The chat template fails on these messages: {error!s:.300}. "
                "Change them, or give another with --chat-template."
            ) from None

    def openings(self) -> list[str]:
        """How rendered prompts begin: the text before the first message or line break."""
        texts = (self.render([_USER]), self.sample)
        return [re.split("SYSTEM0|USER0|\n", text)[0].strip() for text in texts]

    def _needs_own_system(self, with_system: str) -> bool:
        """Whether only the default system prompt asks for thinking, so it must not be replaced."""
        start = self.marks.start
        if not self._thinks or self._try([_USER]).count(start) <= with_system.count(start):
            return False
        off = copy.copy(self)
        off._thinks = False
        return off._try([_SYSTEM, _USER]).startswith(with_system)

    def _detect_tools(self) -> None:
        tool = {"type": "function", "function": _TOOL}
        self.takes_tools = "TOOL0" in self._try([_USER], [_described(tool)])
        self._needs_descriptions = not self._try([_USER], [tool])
        plain, one, two = (
            self._try([_USER, _REPLY | calls], reply=False)
            for calls in ({}, {"tool_calls": _CALLS[:1]}, {"tool_calls": _CALLS})
        )
        self._drops_later_calls = "CALL0" in two and "CALL1" not in two
        self.after_call = one.partition("CALL0")[2].rstrip()
        # What writes a reply's calls into its text, if the template does not write them.
        self.write_calls: CallWriter | None = None
        if not self.takes_tools:
            self.write_calls = write_tagged
        elif one and one == plain:
            self.write_calls = own_writer(str(self._source), self._tokenizer.get_added_vocab())

    def _with_thought(self, message: Message) -> Message:
        """Moves a reply's `<think>` block to where a template with other marks reads it."""
        thought = message.get("thinking") or message.get("reasoning_content") or ""
        content = message["content"]
        if isinstance(content, list):
            return message
        if END_THINK in content:  # the prompt may have held the opening tag
            written, _, content = content.partition(END_THINK)
            thought, content = thought or written.replace(THINK, "", 1).strip(), content.lstrip()
        message = {k: v for k, v in message.items() if k not in ("thinking", "reasoning_content")}
        if self._thinks_in_parts:
            parts = [{"type": "thinking", "thinking": thought}, *as_parts(content)]
            return message | {"content": parts if thought else content}
        if message.get("tool_calls"):
            # Gemma 4 would write the text after the results, and gpt-oss refuses it with a thought.
            thought, content = joined(thought, content), ""
        fields = {"thinking": thought, "reasoning_content": thought} if thought else {}
        return message | fields | {"content": content}

    def _try(
        self, messages: list[Message], tools: list[Message] | None = None, *, reply: bool = True
    ) -> str:
        """The rendered text, or "" if the template refuses the conversation."""
        try:
            return self.render(messages, tools, reply=reply)
        except InputError:
            return ""


def _described(tool: Message) -> Message:
    """OpenAI's API lets a tool have no description. gpt-oss's template does not."""
    function = tool.get("function", tool)
    return tool | {"function": function | {"description": function.get("description") or ""}}
