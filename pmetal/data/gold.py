"""Finds the gold answer in a worked solution, and the working that leads to it."""

import re

from pmetal.data.rows import BadRow

_CALCULATOR = re.compile(r"<<[^<>\n]*>>")
_THINKING_END = re.compile(r"</think(?:ing)?>")
_THINKING_START = re.compile(r"^\s*<think(?:ing)?>")
_ANSWER_LINE = re.compile(r"\n(?:A|Answer):(.+)|^Answer:(.+)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")


def split_working(text: str) -> tuple[str | None, str]:
    """(thinking, reply), from a thinking block or from GSM8K's working above `#### 72`."""
    if "</think" in text and (end := _THINKING_END.search(text)):
        thinking = _THINKING_START.sub("", text[: end.start()])
        return thinking.strip() or None, text[end.end() :].strip()
    working, mark, answer = text.rpartition("####")
    if mark and answer.strip() and "\n" not in answer and "\\boxed" not in answer:
        return _CALCULATOR.sub("", working).strip() or None, answer.strip()
    return None, text


def final_answer(reply: str) -> str:
    """What the reply marks as its answer; with no mark, all of it."""
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if "\\" in reply and (box := _last_box(reply)):
        return box
    if ":" in reply and (line := _ANSWER_LINE.match(reply, max(reply.rfind("\n"), 0))):
        return (line[1] or line[2]).strip()
    return reply


def _last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    box, depth = boxes[-1], 1
    if box[1]:
        return box[1]
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : brace.start()].strip()
    raise BadRow("the answer's last \\boxed{ is never closed")
