"""Decides from the text alone whether two answers are equal, wherever that can be done."""

import math
import re

from pmetal.rewards.extraction import expressions
from pmetal.rewards.notation import HEDGE, LONGEST, quantity, same_quantity, squeeze, tidy

_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH_WORD = re.compile(r"\b(?:yes|true|no|false)\b(?! [a-z])|\byes\b", re.I)
_CHOICE = re.compile(r"\(?([A-J])\)?|\(([a-j])\)")
_CHOSEN = re.compile(r"(?:(?i:option|choice) )?\(?([A-Ja-j])(?:\)?|[).:] (.*))")
_LETTER = re.compile(r"(?<![\w'])[A-J](?=[).:,]|$| or | and )")
_PHRASE = re.compile(r"(?=.*[^\W\d_]{2})[^\W\d_]+(?:[-' ,.]+[^\W\d_]+)*")
_PROSE = re.compile(r"(?<![\\a-zA-Z{])(?!sin|cos|tan|cot|sec|csc|log|exp|and|deg)[a-zA-Z]{3}|\bis ")
_BASE = re.compile(r"([0-9A-F]+)_(\d+)")
_SUM = re.compile(r"[-+*/().\d]*[\d)][-+*][-+*/().\d]+")
_SEVERAL = re.compile(r",(?!\d{3}(?!\d))|;|\b(?:or|and)\b|\\pm")


def is_verbal(gold: str) -> bool:
    """Yes or no, a choice's letter or a phrase: an answer that is not found among the numbers."""
    gold = tidy(gold)
    return quantity(gold) is None and bool(_CHOICE.fullmatch(gold) or _PHRASE.fullmatch(gold))


def compare(gold: str, answer: str) -> bool | tuple[str, str]:
    """Whether they are equal, or else the two in LaTeX for sympy to decide."""
    if max(len(gold), len(answer)) > LONGEST:
        return False
    written, gold, answer = answer, tidy(gold), tidy(answer)
    if not gold or not answer:
        return False
    if squeeze(gold) == squeeze(answer):
        return True
    if gold.lower() in _TRUTH:
        said = {_TRUTH[word.lower()] for word in _TRUTH_WORD.findall(answer)}
        return said == {_TRUTH[gold.lower()]} and not re.search(r"(?i)not (true|false)", answer)
    if choice := _CHOICE.fullmatch(gold):
        return _same_choice(choice[1] or choice[2].upper(), answer)

    expected = quantity(gold)
    if expected is None and _PHRASE.fullmatch(gold):
        return _phrase(gold) == _phrase(answer)
    if quantity(answer) is None and _PROSE.search(answer) and not _PROSE.search(gold):
        stated = {tidy(found) for found in expressions(written.rpartition("=")[2])}
        if HEDGE.search(answer) or len(stated) != 1 or _SEVERAL.search(written.rpartition("=")[0]):
            return False
        answer = stated.pop()
    if expected is None:
        return _compare_expressions(gold, answer)

    if _SEVERAL.search(answer) and quantity(answer) is None:
        listed = [quantity(part.strip()) for part in _SEVERAL.split(answer) if part.strip()]
        return r"\pm" not in answer and all(q and same_quantity(expected, q) for q in listed)
    answer = re.split(r"=|\\approx|≈", answer)[-1].strip()
    if given := quantity(re.sub(r"(?<=\d)(?=[mgsh]$)", " ", answer)):
        return same_quantity(expected, given)
    if _SUM.fullmatch(squeeze(answer)) or _BASE.fullmatch(squeeze(answer)):
        return False  # a sum left undone is not its result
    value = expected.value / 100 if expected.percent else expected.value
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}", answer


def repeats_question(gold: str, answer: str, question: str) -> bool:
    """Whether the answer is the very expression that was to be worked out or simplified."""
    answer = tidy(answer)
    text = squeeze(answer)
    if text == squeeze(tidy(gold)) or not re.search(r"[\w)}][-+*/^!(]|\\[a-z]", text):
        return False
    if fraction := re.fullmatch(r"-?(\d+)/(\d+)", text):
        if math.gcd(int(fraction[1]), int(fraction[2])) == 1:
            return False
    elif quantity(answer):
        return False
    return bool(re.search(rf"(?<!\d){re.escape(text)}(?!\d)", squeeze(tidy(question))))


def _same_choice(letter: str, answer: str) -> bool:
    chosen = _CHOSEN.fullmatch(answer)
    if chosen is None or chosen[1].upper() != letter:
        return False
    return set(_LETTER.findall(chosen[2] or "")) <= {letter}


def _phrase(text: str) -> list[str]:
    words = re.findall(r"\w+", text.casefold())
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _compare_expressions(gold: str, answer: str) -> bool | tuple[str, str]:
    if squeeze(gold) == squeeze(answer):
        return True
    if _BASE.fullmatch(squeeze(gold)) or _BASE.fullmatch(squeeze(answer)):
        return False  # math-verify ignores the base
    if _PROSE.search(gold) and gold.casefold() == answer.casefold():
        return True
    if _is_bare_list(gold) and re.fullmatch(r"[(\[][^()]*,[^()]*[)\]]", answer):
        return False  # math-verify would take the point or interval for a set
    if _is_bare_list(answer) and re.fullmatch(r"\(.*,.*\)", gold):
        answer = f"({answer})"
    return gold, answer


def _is_bare_list(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            return True
    return False
