"""Writes the Modelfile from which `ollama create` makes a model.

Its template has no tool calls. Ollama replaces the template with its own for Gemma 4, and its
sliding window is one token wider than Gemma's.
"""

import json
import logging
import re

from pmetal.export.gguf import MODEL_FILE
from pmetal.export.gguf.prompting import (
    CONVERSATION,
    QUESTION,
    SYSTEM,
    after_system_prompt,
    default_system_prompt,
)
from pmetal.export.gguf.tokenizer import adds_bos
from pmetal.models.chat import Chat
from pmetal.records import Message

logger = logging.getLogger(__name__)

_LONGER = [
    *CONVERSATION,
    {"role": "assistant", "content": "REPLY1"},
    {"role": "user", "content": "USER2"},
]
# Each %s is a Go string. The last user message is followed by the start of the reply.
_GO_TEMPLATE = (
    "{{ if .System }}{{ %s }}{{ .System }}{{ if ne .System %s }}{{ %s }}{{ end }}{{ %s }}"
    "{{ else }}{{ %s }}{{ end }}"
    '{{ $before := "" }}{{ range .Messages }}'
    '{{ if eq .Role "user" }}{{ $before }}{{ .Content }}{{ $before = %s }}'
    '{{ else if eq .Role "assistant" }}{{ %s }}{{ .Content }}{{ end }}{{ end }}{{ %s }}'
)


def modelfile(chat: Chat) -> str:
    lines = [f"FROM ./{MODEL_FILE}"]
    if template := _go_template(chat):
        lines.append(f"TEMPLATE {_quoted(template)}")
    else:
        logger.warning(
            "This chat template has no equal in a Modelfile, so Ollama must read it from %s. "
            "Older versions do not, so use the newest.",
            MODEL_FILE,
        )
    # A system prompt that cannot be quoted is still the default of both templates.
    if system := _quoted(_system_prompt(chat)):
        lines.append(f"SYSTEM {system}")
    stops = chat.tokenizer.convert_ids_to_tokens(sorted(chat.stop_ids))
    lines += [f"PARAMETER stop {quoted}" for stop in stops if (quoted := _quoted(stop or ""))]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default is 1.1, and training had none
    return "\n".join(lines) + "\n"


def _system_prompt(chat: Chat) -> str:
    """Trimmed if the chat template trims it, since a Go template cannot."""
    whole = default_system_prompt(chat) or ""
    texts = {
        chat.template.render([SYSTEM | {"content": t}, QUESTION]) for t in (whole, whole.strip())
    }
    return whole.strip() if len(texts) == 1 else whole


def _go_template(chat: Chat) -> str | None:
    """The chat template in Go's syntax, if all that it does is put fixed text between messages."""
    bos = chat.tokenizer.bos_token if adds_bos(chat) else ""  # which Ollama adds

    def between(messages: list[Message], rendered: list[Message]) -> list[str]:
        contents = "|".join(message["content"] for message in messages)
        return re.split(contents, chat.template.render(rendered).removeprefix(bos))

    texts = between([SYSTEM, *CONVERSATION], [SYSTEM, *CONVERSATION])
    if len(texts) != 5:
        return None
    before_system, after_system, before_reply, after_reply, end = texts
    start = between([QUESTION], chat.instruct([QUESTION]))[0]
    for messages in ([QUESTION], _LONGER):
        rest = [*[before_reply, after_reply] * (len(messages) // 2), end]
        with_system = [SYSTEM, *messages]
        if between(with_system, with_system) != [before_system, after_system, *rest]:
            return None
        if between(messages, chat.instruct(messages)) != [start, *rest]:
            return None
    system = (before_system, _system_prompt(chat), after_system_prompt(chat), after_system)
    parts = (*system, start, after_reply, before_reply, end)
    return _GO_TEMPLATE % tuple(map(_go_string, parts))


def _go_string(text: str) -> str:
    """Go reads JSON's escapes, except that it has no surrogate pairs."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _quoted(text: str) -> str | None:
    """None if Ollama would not read the text back as it is.

    A Modelfile has no escapes. A line that ends in three quotes ends the value, and characters that
    are not printable are dropped.
    """
    ends_early = re.search(r'"""\s*[\r\n]', text)
    if not text or ends_early or not re.sub(r"[\t\r\n]", "", text).isprintable():
        return None
    return f'"""{text}"""'
