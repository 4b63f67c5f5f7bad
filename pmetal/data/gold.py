"""Splits a dataset's worked solution into its reasoning and its gold answer."""

import itertools
import re

from pmetal.data.marks import CALCULATOR, distinct_texts, final_boxes
from pmetal.data.rows import BadRow

_THINKING_END = re.compile(r"</think(?:ing)?>")
_THINKING_START = re.compile(r"^\s*<think(?:ing)?>")
_ANSWER_LINE = re.compile(r"\n(?:A|Answer):(.+)|^Answer:(.+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")


def split_working(text: str) -> tuple[str | None, str]:
    """Returns (thinking, reply). The thinking is a `<think>` block, or the text above `#### 72`."""
    if "</think" in text and (end := _THINKING_END.search(text)):
        thinking = _THINKING_START.sub("", text[: end.start()])
        return thinking.strip() or None, text[end.end() :].strip()
    working, mark, answer = text.rpartition("####")
    if mark and answer.strip() and "\n" not in answer and "\\boxed" not in answer:
        return CALCULATOR.sub("", working).strip() or None, answer.strip()
    return None, text


def final_answer(reply: str) -> str:
    """Returns the answer that the reply marks, or the whole reply if it marks none.

    Boxes that belong to one answer, such as the two roots of an equation, are joined by commas.
    """
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    openings = list(_BOX.finditer(reply))
    if openings and not _is_closed(reply, openings[-1].end()):
        raise BadRow("the answer's last \\boxed{ is never closed")
    if "\\" in reply and (boxes := final_boxes(reply)):
        return ", ".join(distinct_texts(boxes))
    if ":" in reply and (line := _ANSWER_LINE.match(reply, max(reply.rfind("\n"), 0))):
        return (line[1] or line[2]).strip()
    return reply


def _is_closed(text: str, start: int) -> bool:
    """Whether the brace that opens just before `start` has a closing brace."""
    steps = ({"{": 1, "}": -1}.get(brace[0], 0) for brace in _BRACE.finditer(text, start))
    return -1 in itertools.accumulate(steps)
