"""Tells a completion's thinking from its reply."""

import re
from dataclasses import dataclass

_TAG = re.compile(r"<(/?)think(?:ing)?>")


@dataclass(frozen=True, slots=True)
class Parts:
    before: str = ""
    thought: str = ""
    reply: str | None = None  # what follows the last block; None while a block is still open
    opened: int = 0
    closed: int = 0


def split_thinking(text: str, opens_thinking: bool = False) -> Parts:
    """With `opens_thinking` the text begins inside a block, which the template opened."""
    tags = list(_TAG.finditer(text))
    opening = [tag for tag in tags if not tag[1]]
    closing = [tag for tag in tags if tag[1]]
    opened = len(opening) + opens_thinking
    if not opened and not closing:
        return Parts(reply=text)
    start, end = opening[0].span() if opening and not opens_thinking else (0, 0)
    thought = text[end : closing[0].start() if closing else None]
    reply = text[tags[-1].end() :] if tags and tags[-1][1] else None
    return Parts(text[:start], thought, reply, opened, len(closing))
