"""Turns the value of one cell into text."""

import re
import unicodedata
from decimal import Decimal
from numbers import Number
from typing import Any

from pmetal.data.rows import BadRow

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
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
