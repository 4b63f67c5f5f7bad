"""Multiple-choice rows: lists the options in the prompt, and gives the gold answer's letter."""

import ast
import re
import string
import warnings
from dataclasses import dataclass
from typing import Any

from pmetal.data.cells import cell_text
from pmetal.data.columns import unpacked
from pmetal.data.rows import BadRow
from pmetal.errors import InputError
from pmetal.records import ASK_FOR_LETTER

_QUOTED = re.compile(r"""'(?>(?:[^'\\\n]|\\.)*)'|"(?>(?:[^"\\\n]|\\.)*)\"""")
_NUMPY_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern})\s+)+(?:{_QUOTED.pattern})\]")
_LETTERED_TEXT = re.compile(r"\s*\(?a ?[).:].*\bb ?[).:]", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Options:
    texts: dict[str, str]  # by letter
    labels: dict[str, str]  # from the row's own labels, such as ARC's "1" to "4", to letters

    def listed_after(self, question: str) -> str:
        """The text to add to the question, which may list the options already."""
        listed = all(
            re.search(rf"\b{letter}[.):]\s*{re.escape(text)}", question)
            for letter, text in self.texts.items()
        )
        lines = [] if listed else [f"{letter}. {text}" for letter, text in self.texts.items()]
        return "\n".join([*lines, ASK_FOR_LETTER])


def read_options(cell: Any) -> Options | None:
    """The options in a cell. None if it holds something else."""
    if isinstance(cell, str) and _NUMPY_LIST.fullmatch(cell.strip()):
        # pandas saves an array with no commas, which Python would read as one string.
        try:
            with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
                cell = [ast.literal_eval(text) for text in _QUOTED.findall(cell)]
        except (SyntaxError, ValueError):
            raise BadRow("the options are not a valid list; write them as JSON") from None
    value, labels = unpacked(cell), None
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict) and all(len(str(key)) == 1 for key in value):
        labels = sorted((key for key in value if value[key] is not None), key=str)
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(v, dict) and "text" in v for v in value):
        value, labels = [v["text"] for v in value], [v.get("label") for v in value]
    if not isinstance(value, list | tuple) or len(value) < 2:
        return None
    texts = [cell_text(option) for option in value]
    if None in texts:
        return None
    if len(texts) > len(string.ascii_uppercase):
        raise BadRow(f"{len(texts)} options are too many to letter; put them in the prompt")
    lettered = {
        letter: re.sub(rf"^\(?{letter}(?:\)|[.:]\s)\s*(?=.)", "", text or "")
        for letter, text in zip(string.ascii_uppercase, texts, strict=False)
    }
    labels = labels if isinstance(labels, list) else []
    return Options(lettered, dict(zip(map(str, labels), lettered, strict=False)))


def written_options(cell: Any) -> str | None:
    """Options that a cell lists as text, as in "a) 5, b) 7". They join the prompt unchanged."""
    return cell_text(cell) if isinstance(cell, str) and _LETTERED_TEXT.match(cell) else None


@dataclass
class GoldLetters:
    """Finds each gold answer's letter, and checks that a dataset's numbers all mean one thing.

    A number may be an option's position from 0, as in MMLU, or an option's text.
    """

    as_position: str = ""  # the first row read by position, whose number is another option's text
    as_text: str = ""  # the first row whose number can only be an option's text

    def letter(self, gold: str, options: Options, prefer_position: bool, origin: str) -> str:
        if gold in options.labels:
            return options.labels[gold]
        if gold.strip("().") in options.texts:
            return gold.strip("().")
        folded = gold.casefold()
        by_text = next((k for k, text in options.texts.items() if text.casefold() == folded), None)
        if prefer_position:
            by_position = {str(n): letter for n, letter in enumerate(options.texts)}.get(gold)
            if by_position and by_text not in (None, by_position):
                self.as_position = self.as_position or origin
            elif by_text and not by_position:
                self.as_text = self.as_text or origin
            if self.as_position and self.as_text:
                raise InputError(
                    f"The answer in {self.as_text} is an option's text, but the one in "
                    f"{self.as_position} could be an option's text or its position from 0. "
                    "Write the answers as letters."
                )
            if by_position:
                return by_position
        if by_text:
            return by_text
        if gold.upper() in options.texts:
            return gold.upper()
        raise BadRow(f"the answer {gold!r:.40} is neither an option nor an option's letter")
