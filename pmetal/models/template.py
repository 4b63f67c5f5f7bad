"""A chat template, and its habits, which are found by trying it on a short conversation."""

import re
from datetime import date
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.models.hub import read_optional
from pmetal.records import Message

RAW = "{{ messages | map(attribute='content') | join('\n\n') }}"
# For a base model. With nothing to end the question, it would go on writing the question.
TRANSCRIPT = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | capitalize + ': ' }}"
    "{{ m.content + '\n\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_SYSTEM: Message = {"role": "system", "content": "SYSTEM0"}
_USER: Message = {"role": "user", "content": "USER0"}
_REPLY: Message = {"role": "assistant", "content": "REPLY0"}


def own_source(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """A model may have several templates, by name. An older processor keeps its own in a file."""
    own = tokenizer.chat_template
    return own or read_optional(folder, "chat_template.json").get("chat_template")


def read_source(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. "
            "--chat-template takes a Jinja file in UTF-8, or none."
        ) from None


class Template:
    def __init__(
        self, tokenizer: Any, source: str | dict[str, str], thinks: bool, today: date
    ) -> None:
        self._today = today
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
        self.sample = self.render([_SYSTEM, _USER])
        self.after_reply = ""
        if self._shows([_USER, _REPLY]):
            self.after_reply = self.render([_USER, _REPLY], reply=False).partition("REPLY0")[2]

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, reply: bool = True
    ) -> str:
        """With `reply`, the text ends where the assistant is to begin."""
        if not self._takes_system:
            messages = _fold_system(messages)
        if self._wants_parts:
            messages = [m | {"content": as_parts(m["content"])} for m in messages]
        source = self._source
        if isinstance(source, dict):
            source = (tools and source.get("tool_use")) or source.get("default", "")
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=self._thinks,
                strftime_now=self._today.strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"The chat template fails on these messages: {error!s:.300}. "
                "Change them, or give another with --chat-template."
            ) from None

    def openings(self) -> list[str]:
        """How its texts begin: all before the first message, up to the end of a line."""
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
    """Two messages' contents as one, with a blank line between."""
    if not first or not second:
        return first or second
    if isinstance(first, str):
        return (
            f"{first}\n\n{second}" if isinstance(second, str) else as_parts(f"{first}\n\n") + second
        )
    return first + as_parts("\n\n") + as_parts(second)


def add_to_system(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": joined(first["content"], text)}, *rest]


def _fold_system(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]
