"""Multiple-choice rows: lists the options in the prompt, and gives the gold answer's letter."""

import re
import string
from typing import Any

from pmetal.data.cells import cell_text
from pmetal.data.rows import BadRow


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
