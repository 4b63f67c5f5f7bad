"""Decides from the text alone whether two answers are equal, wherever that can be done."""

import math
import re

from pmetal.rewards.math.extraction import expressions
from pmetal.rewards.math.notation import (
    HEDGE,
    LONGEST,
    quantity,
    same_quantity,
    squeeze,
    tidy,
    without_unit,
)

_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH_WORD = re.compile(r"\b(?:yes|true|no|false)\b(?! [a-z])|\byes\b", re.I)
_CHOICE = re.compile(r"\(?([A-Z])\)?|\(([a-z])\)")
_CHOSEN = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])(?:\)?|[).:] (.*))")
_LETTER = re.compile(r"(?<![\w'])[A-Z](?=[).:,]|$| or | and )")
_PHRASE = re.compile(r"(?=.*[^\W\d_]{2})[^\W\d_]+(?:[-' ,.]+[^\W\d_]+)*")
_PROSE = re.compile(r"(?<![\\a-zA-Z{])(?!sin|cos|tan|cot|sec|csc|log|exp|and|deg)[a-zA-Z]{3}|\bis ")
_DATE_OR_TIME = re.compile(r"\d+([-/])\d+\1\d+|\d\d?:\d\d(?: ?[ap]\.?m)?", re.I)
_ASIDE = re.compile(r"([^()]+) \((?=.*(?:[a-z]{2}|\d ?[-+*/] ?\d))[^()]*\)")  # 18 (9 * 2)
_EQUATION = re.compile(r"[^=]*(?:[a-z] ?[-+^]|[-+] ?\d*[a-z]\b)[^=]*= ?0")  # not a result of 0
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
    # "The winner is Evelyn"
    named = answer if HEDGE.search(answer) else answer.rpartition(" is ")[2]
    if choice := _CHOICE.fullmatch(gold):
        return any(_same_choice(choice[1] or choice[2].upper(), text) for text in (answer, named))

    expected = quantity(gold)
    if expected is None and _PHRASE.fullmatch(gold):
        return _phrase(gold) in (_phrase(answer), _phrase(named))
    if _DATE_OR_TIME.fullmatch(gold):  # which sympy would subtract or divide
        return _moment(gold) in (_moment(answer), _moment(without_unit(answer)))
    if expected and (aside := _ASIDE.fullmatch(answer)) and not HEDGE.search(answer):
        answer = aside[1] if quantity(aside[1]) else answer
    if quantity(answer) is None and _is_prose(answer) and (expected or not _is_prose(gold)):
        stated = {tidy(found) for found in expressions(written.rpartition("=")[2])}
        if HEDGE.search(answer) or len(stated) != 1 or _SEVERAL.search(written.rpartition("=")[0]):
            return False
        answer = stated.pop()
    if expected is None:
        return _compare_expressions(gold, answer)

    if _SEVERAL.search(answer) and quantity(answer) is None:
        listed = [quantity(part.strip()) for part in _SEVERAL.split(answer) if part.strip()]
        return r"\pm" not in answer and all(q and same_quantity(expected, q) for q in listed)
    if _EQUATION.fullmatch(answer):
        return False
    answer = re.split(r"=|\\approx|≈", answer)[-1].strip()
    if given := quantity(re.sub(r"(?<=\d)(?=[mgsh]$)", " ", answer)):
        return same_quantity(expected, given)
    if _SUM.fullmatch(squeeze(answer)) or _BASE.fullmatch(squeeze(answer)):
        return False  # a sum left undone is not its result
    value = expected.value / 100 if expected.percent else expected.value
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}", without_unit(answer)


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


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(without_unit(text)))


def _same_choice(letter: str, answer: str) -> bool:
    chosen = _CHOSEN.fullmatch(answer)
    if chosen is None or chosen[1].upper() != letter:
        return False
    return set(_LETTER.findall(chosen[2] or "")) <= {letter}


def _moment(text: str) -> str:
    return re.sub(r"(?<!\d)0(?=\d)|[ .]", "", text.lower())


def _phrase(text: str) -> list[str]:
    words = re.findall(r"\w+", text.casefold())
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _compare_expressions(gold: str, answer: str) -> bool | tuple[str, str]:
    gold, answer = without_unit(gold), without_unit(answer)
    if squeeze(gold) == squeeze(answer):
        return True
    if _BASE.fullmatch(squeeze(gold)) or _BASE.fullmatch(squeeze(answer)):
        return False  # math-verify ignores the base
    if _is_prose(gold) and gold.casefold() == answer.casefold():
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
