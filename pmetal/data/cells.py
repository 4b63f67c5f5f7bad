"""Turns the value of one cell into text."""

import re
import unicodedata
from decimal import Decimal
from numbers import Number
from typing import Any

from pmetal.data.latex import restore_latex

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def cleaned(text: str) -> str:
    """Removes the invisible damage of copying, such as no-break spaces, NULs and colour codes."""
    text = restore_latex(text)  # for text that was stored as JSON inside a cell
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    if not text.isascii():  # macOS often stores a letter and its accent as two characters
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    return text.replace("\0", "")


def cell_text(value: Any) -> str | None:
    """Returns a cell as text, or None for a list or an object.

    The number 72.0 becomes `72`, and no number is written with an exponent.
    """
    if isinstance(value, str):
        return cleaned(value).strip()
    if isinstance(value, list | tuple) and len(value) == 1:
        return cell_text(value[0])
    if isinstance(value, float) and abs(value) != float("inf"):
        return format(Decimal(str(value)), "f").removesuffix(".0")
    return str(value) if isinstance(value, Number) else None
