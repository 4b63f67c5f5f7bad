"""Splits a completion into its `<think>` block and the reply that follows."""

import re
from dataclasses import dataclass

_TAG = re.compile(r"<(/?)think(?:ing)?>")
_RESPONSE = re.compile(r"\s*<response>(.*?)(?:</response>\s*)?", re.DOTALL)  # Granite 3's wrapper


@dataclass(frozen=True, slots=True)
class Parts:
    """A completion, split at its thinking tags."""

    before: str = ""  # the text before the first block
    thought: str = ""  # the content of the first block
    reply: str | None = None  # the text after the last block; None if that block is not closed
    opened: int = 0  # the number of opening tags, including one in the prompt
    closed: int = 0  # the number of closing tags


def split_thinking(text: str, opens_thinking: bool = False) -> Parts:
    """Splits the text. Pass `opens_thinking` if the chat template already opened a block."""
    tags = list(_TAG.finditer(text))
    opening = [tag for tag in tags if not tag[1]]
    closing = [tag for tag in tags if tag[1]]
    opened = len(opening) + opens_thinking
    if not opened and not closing:
        return Parts(reply=text)
    start, end = opening[0].span() if opening and not opens_thinking else (0, 0)
    thought = text[end : closing[0].start() if closing else None]
    reply = text[tags[-1].end() :] if tags and tags[-1][1] else None
    if reply and (wrapped := _RESPONSE.fullmatch(reply)):
        reply = wrapped[1]
    return Parts(text[:start], thought, reply, opened, len(closing))
