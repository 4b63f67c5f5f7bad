"""Finds what a completion gives as its answer: the text after the thinking, and the code in it."""

import re
import textwrap
from collections.abc import Collection

from pmetal.data.conversation import text_of
from pmetal.records import Completion, Group
from pmetal.rewards.thinking import split_thinking

_OPENING = re.compile(
    r"(?P<before>[^`]*?)(?P<fence>`{3,}|^~{3,}) ?(?P<language>[\w+-]*)(?: \w+=\"[^\"]*\")*\s*"
)
# Code that starts on its fence's line, with no attribute such as title="a.py" before it.
_CROWDED = re.compile(
    r'^((?:[^`\n]*:)? *```(?:json|sql|python)) +(?!\w+=")(?=\S)', re.IGNORECASE | re.MULTILINE
)
_INLINE = re.compile(r"\s*`([^`]+)`\s*")
_ON_ONE_LINE = re.compile(r"\s*```(?:(?:json|sql|python)\b)? ?([^\n]*?)```\s*", re.IGNORECASE)


def reply_of(completion: Completion, group: Group) -> str | None:
    """The text after the thinking block, or None if that block is never closed.

    A prefill that opens an object or a code block is part of the reply.
    """
    last, text = group.problem.messages[-1:], completion.text
    prefill = "".join(text_of(m["content"] or "") for m in last if m["role"] == "assistant")
    if prefill.lstrip().startswith(("{", "[", "```")):
        text = prefill + text
    return split_thinking(text, group.prompt.opens_thinking).reply


def code_blocks(reply: str, languages: Collection[str], truncated: bool = False) -> list[str]:
    """The fenced blocks that name one of `languages`, or else those that name none.

    A reply with no fence is one block. If it was `truncated`, only a closed block counts.
    """
    if alone := _ON_ONE_LINE.fullmatch(reply) or _INLINE.fullmatch(reply):
        return [alone[1]]
    blocks: list[tuple[str, list[str]]] = []
    opening = None
    for line in _CROWDED.sub(r"\1\n", reply).split("\n"):
        if opening is None:
            if opening := _OPENING.fullmatch(line):
                blocks.append((opening["language"].lower(), []))
        elif line.rstrip().endswith(opening["fence"]):
            blocks[-1][1].append(line.rstrip().rstrip(opening["fence"][0]))
            if opening["before"].isspace():  # as in a Markdown list
                blocks[-1][1][:] = [textwrap.dedent("\n".join(blocks[-1][1]))]
            opening = None
        else:
            blocks[-1][1].append(line)
    if not blocks:
        return [] if truncated else [reply]
    finished = blocks[:-1] if truncated and opening else blocks
    named = [lines for language, lines in finished if language in languages]
    unnamed = [lines for language, lines in finished if not language]
    return ["\n".join(lines) for lines in named or unnamed]
