"""A cell as text, the gold answer inside it, and the working that leads there."""

import re
import string
import unicodedata
from decimal import Decimal
from numbers import Number
from typing import Any

from pmetal.data.rows import BadRow

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CALCULATOR = re.compile(r"<<[^<>\n]*>>")
_THINKING_END = re.compile(r"</think(?:ing)?>")
_THINKING_START = re.compile(r"^\s*<think(?:ing)?>")
_ANSWER_LINE = re.compile(r"\n(?:A|Answer):(.+)|^Answer:(.+)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| ([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
# In JSON, one backslash before these names is a valid escape, so nothing else notices.
_EATEN_LATEX = {"\boxed": "\\boxed", "\frac": "\\frac", "\times": "\\times", "\text{": "\\text"}


def cleaned(text: str) -> str:
    """Without what copying and exporting leave unseen: no-break spaces, NULs and colour codes."""
    if "\b" in text or "\f" in text or "\t" in text:
        for eaten, meant in _EATEN_LATEX.items():
            if eaten in text:
                raise BadRow(f"{meant} was read as a control character; write it as \\{meant}")
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    if not text.isascii():  # macOS often writes an accent apart from its letter
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    return text.replace("\0", "")


def cell_text(value: Any) -> str | None:
    """None for a list or an object. 72.0 is `72`, and no number gets an exponent."""
    if isinstance(value, str):
        return cleaned(value).strip()
    if isinstance(value, list | tuple) and len(value) == 1:
        return cell_text(value[0])
    if isinstance(value, float) and abs(value) != float("inf"):
        return format(Decimal(str(value)), "f").removesuffix(".0")
    return str(value) if isinstance(value, Number) else None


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


def lettered(options: Any) -> dict[str, str]:
    """A multiple-choice question's options by letter. Empty if the cell holds something else."""
    if isinstance(options, dict) and set(options) <= set(string.ascii_uppercase):
        options = [options[letter] for letter in sorted(options) if options[letter] is not None]
    if not isinstance(options, list | tuple) or not 2 <= len(options) <= 26:
        return {}
    texts = [cell_text(option) for option in options]
    if None in texts:
        return {}
    return {
        letter: re.sub(rf"^\(?{letter}(?:\)|[.:]\s)\s*(?=.)", "", text or "")
        for letter, text in zip(string.ascii_uppercase, texts, strict=False)
    }


def options_text(options: dict[str, str], question: str) -> str:
    """What to add to the question, which may list the options already."""
    listed = all(
        re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question)
        for letter, text in options.items()
    )
    lines = [] if listed else [f"{letter}. {text}" for letter, text in options.items()]
    return "\n".join([*lines, "Answer with the letter of the right option."])


def gold_letter(gold: str, options: dict[str, str], *, is_index: bool) -> str:
    letters = list(options)
    if is_index and 0 <= int(gold) < len(letters):
        return letters[int(gold)]
    if gold.strip("().") in options:
        return gold.strip("().")
    for letter, text in options.items():
        if text.casefold() == gold.casefold():
            return letter
    if gold.upper() in options:
        return gold.upper()
    raise BadRow(f"the answer {gold!r:.40} is neither an option nor an option's letter")
