"""Grades a multiple-choice answer against the options that the question lists."""

import re
from collections.abc import Mapping

from pmetal.rewards.math.comparison import Comparison, chosen_option, compare, is_prose
from pmetal.rewards.math.notation import HEDGE, LONGEST, quantity, tidy
from pmetal.rewards.math.text import predicate

_MARKER = re.compile(r"(?<![^\s{$])\(?([A-Z])(?:\)\}?|[.:](?=\s))")


def listed_options(question: str) -> dict[str, str]:
    """Returns the question's last list of options by letter, from `A. text` or `(A) text`."""
    lists: list[list[re.Match[str]]] = []
    markers = list(_MARKER.finditer(question))
    at_line_start = [m for m in markers if m.start() == 0 or question[m.start() - 1] == "\n"]
    for marker in at_line_start if len(at_line_start) > 1 else markers:
        if marker[1] == "A":
            lists.append([marker])
        elif lists and ord(marker[1]) == ord("A") + len(lists[-1]):
            lists[-1].append(marker)
    found = next((found for found in reversed(lists) if len(found) > 1), [])
    ends = [marker.start() for marker in found[1:]] + [len(question)]
    return {
        marker[1]: question[marker.end() : end].strip().partition("\n")[0].rstrip(",; ")
        for marker, end in zip(found, ends, strict=False)
    }


def compare_choice(letter: str, answer: str, options: Mapping[str, str]) -> Comparison:
    """Accepts the right letter, the right option's text, or both if they agree."""
    if len(answer) > LONGEST:
        return False
    right = options[letter]
    if (chosen := chosen_option(answer)) is None:
        return compare(right, answer)
    if chosen[0] != letter:
        return False
    text = chosen[1]
    if not text or compare(right, text) is True:
        return True
    text = predicate(text)
    if quantity(text) or not (is_prose(text) or is_prose(tidy(right))):
        return compare(right, text)
    # The text is an explanation. It must not hedge, or start with another option.
    wrong = (tidy(option) for other, option in options.items() if other != letter)
    if any(re.match(rf"{re.escape(option)}(?!\w)", text, re.I) for option in wrong if option):
        return text.casefold().startswith(tidy(right).casefold()) and not HEDGE.search(text)
    return compare(letter, answer) is True and not re.search(r"(?i)\b(?:or|maybe)\b", text)


def adjacent_option(reply: str, options: Mapping[str, str]) -> list[str]:
    r"""Returns the option whose text follows a letter outside its mark, as in `\boxed{B} 30`."""
    line = reply.rstrip().rpartition("\n")[2][-LONGEST:]
    found = re.search(r".*\b[A-Z](?:[)}][)}$*.:]*|\.) +(.+)", line)
    text = tidy(found[1]).strip("()").casefold() if found else None
    return [option for option in options.values() if tidy(option).casefold() == text][:1]
