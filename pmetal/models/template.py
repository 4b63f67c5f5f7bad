"""Wraps a chat template, and detects how it treats system prompts, tools and replies."""

import re
from datetime import date
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.models.hub import read_optional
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
_CALL: Message = {  # Mistral's template needs an id of nine characters
    "id": "call00000",
    "type": "function",
    "function": {"name": "CALL0", "arguments": {"a": "b"}},
}


def own_source(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """The model's own chat template, or several by name. None if it has none that is usable.

    A vision model's template is its processor's. That of a base vision model may know no roles.
    """
    own = tokenizer.chat_template
    if "vision_config" not in read_optional(folder, "config.json"):
        return own or read_optional(folder, "chat_template.json").get("chat_template")
    source = read_optional(folder, "chat_template.json").get("chat_template") or own
    return source if "role" in str(source) else None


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
        self._takes_system, self._wants_parts = True, False
        if not self._shows([_USER]):
            self._wants_parts = True  # as vision models' templates do
            if "USER0" not in self.render([_USER]):
                raise InputError(
                    "The chat template leaves out the user's message. "
                    "Give --chat-template a Jinja file that loops over `messages`, or none."
                )
        self._takes_system = self._shows([_SYSTEM, _USER])
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": "TOOL0", "description": "", "parameters": parameters}
        try:
            self.takes_tools = "TOOL0" in self.render(
                [_USER], [{"type": "function", "function": function}]
            )
        except InputError:
            self.takes_tools = False
        try:
            replies = (_REPLY, _REPLY | {"tool_calls": [_CALL]})
            plain, calling = (self.render([_USER, reply], reply=False) for reply in replies)
            self.drops_calls = plain == calling
        except InputError:
            self.drops_calls = False  # it refuses such a message, and says why
        self.sample = self.render([_SYSTEM, _USER])
        self.after_reply = ""  # the text that closes an assistant message
        if self._shows([_USER, _REPLY]):
            self.after_reply = self.render([_USER, _REPLY], reply=False).partition("REPLY0")[2]

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, reply: bool = True
    ) -> str:
        """Renders a conversation. With `reply`, the text ends with the generation prompt."""
        if not self._takes_system:
            messages = _fold_system(messages)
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

    def _shows(self, messages: list[Message]) -> bool:
        try:
            text = self.render(messages, reply=messages[-1] is not _REPLY)
        except InputError:
            return False
        return all(message["content"] in text for message in messages)


def as_parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(first: str | list[Message], second: str | list[Message]) -> str | list[Message]:
    """Joins the contents of two messages, with a blank line between them."""
    if not first or not second:
        return first or second
    if isinstance(first, str):
        return (
            f"{first}\n\n{second}" if isinstance(second, str) else as_parts(f"{first}\n\n") + second
        )
    return first + as_parts("\n\n") + as_parts(second)


def add_to_system(messages: list[Message], text: str) -> list[Message]:
    """Appends `text` to the system message, which is created if there is none."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": joined(first["content"], text)}, *rest]


def _fold_system(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message."""
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]
