"""Compares an answer with the gold answer, and leaves to SymPy only what the text cannot settle."""

import math
import re
from decimal import Decimal

from pmetal.rewards.math.context import is_denied
from pmetal.rewards.math.expressions import expressions
from pmetal.rewards.math.notation import (
    HEDGE,
    LONGEST,
    Quantity,
    quantity,
    same_quantity,
    squeeze,
    tidy,
    variables,
    without_unit,
)
from pmetal.rewards.math.relations import INEQUALITY, RELATION, stated_values
from pmetal.rewards.math.text import is_text, predicate, same_text

# The verdict, or LaTeX expressions that SymPy must find equal, with the gold answer first.
Comparison = bool | tuple[str, ...]

_TRUTH = {"yes": True, "true": True, "no": False, "false": False}
_TRUTH_WORD = re.compile(r"\b(?:yes|true|no|false)\b(?! [a-z])|\byes\b", re.I)
_TRUTH_HEDGE = re.compile(
    r"(?:\b(?:not|never|or|maybe|perhaps)|n['’]t),? (?:\w+ ){0,2}(?:true|false|yes|no\b(?! [a-z]))"
    r"|\b(?:yes|no|true|false)[,.]? (?:or|maybe|perhaps)\b",
    re.I,
)
_CHOICE = re.compile(r"\(?([A-Z])\)?|\(([a-z])\)")
_CHOSEN = re.compile(
    r"(?:(?i:option|choice) )?\(?([A-Za-z])"
    r"(?:\)?(?: is (?:correct|right|the (?:correct |right )?answer))?|[).:] (.*))"
)
_LETTER = re.compile(r"(?<![\w'])[A-Z](?=[).:,]|$| or | and )")
_PROSE = re.compile(r"(?<![\\a-zA-Z{])(?!sin|cos|tan|cot|sec|csc|log|exp|and|deg)[a-zA-Z]{3}|\bis ")
_DATE_OR_TIME = re.compile(r"\d+([-/])\d+\1\d+|\d\d?:\d\d(?: ?[ap]\.?m)?", re.I)
_ASIDE = re.compile(r"([^()]+) \((?=.*(?:[a-z]{2}|\d ?[-+*/] ?\d))[^()]*\)")  # 18 (9 * 2)
_BASE = re.compile(r"([0-9A-F]+)_(\d+)")
_SUM = re.compile(r"[-+*/().\d]*[\d)][-+*][-+*/().\d]+")
_SEPARATOR = re.compile(r"[(\[{]|[)\]}]|(,(?!\d{3}(?!\d))|;|\b(?:or|and)\b|(?<=\d) (?=[a-z] ?=))")
_ASSIGNED = re.compile(r"([a-z]) ?=")
_INTERVAL = re.compile(r"[(\[].*,.*[)\]]")


def is_verbal(gold: str) -> bool:
    """Whether the gold answer is a letter or text, which is not found among a reply's numbers."""
    return is_text(gold) or choice_letter(gold) is not None


def choice_letter(gold: str) -> str | None:
    """Returns the gold answer as a capital letter, if it names a multiple-choice option."""
    choice = _CHOICE.fullmatch(tidy(gold))
    return choice[1] or choice[2].upper() if choice else None


def chosen_option(answer: str) -> tuple[str, str] | None:
    """Returns the letter that an answer such as "(B) 20" chooses, and the text after it."""
    answer = tidy(answer)
    chosen = _CHOSEN.fullmatch(answer) or _CHOSEN.fullmatch(predicate(answer))
    return (chosen[1].upper(), chosen[2] or "") if chosen else None


def is_prose(tidied: str) -> bool:
    """Whether the text holds words other than units and the names of functions."""
    return bool(_PROSE.search(without_unit(tidied)))


def compare(gold: str, answer: str, question: str = "") -> Comparison:
    """Decides whether the answer equals the gold answer, or returns what SymPy must compare."""
    if gold.strip() == answer.strip():
        return bool(gold.strip())
    if max(len(gold), len(answer)) > LONGEST or (is_text(gold) and not _is_truth(gold)):
        return same_text(gold, answer)
    if letter := choice_letter(gold):
        chosen = chosen_option(answer)
        return chosen is not None and {chosen[0], *_LETTER.findall(chosen[1])} == {letter}
    written, gold, answer = answer, tidy(gold), tidy(answer)
    if not gold or not answer:
        return False
    if squeeze(gold) == squeeze(answer):
        return True
    if _is_truth(gold):
        said = {_TRUTH[word.lower()] for word in _TRUTH_WORD.findall(answer)}
        return said == {_TRUTH[gold.lower()]} and not _TRUTH_HEDGE.search(answer)
    if _DATE_OR_TIME.fullmatch(gold):  # SymPy would subtract or divide its parts
        return _moment(gold) in (_moment(answer), _moment(without_unit(answer)))

    expected = quantity(gold)
    if expected and (aside := _ASIDE.fullmatch(answer)) and not HEDGE.search(answer):
        answer = aside[1] if quantity(aside[1]) else answer
    if quantity(answer) is None and is_prose(answer) and (expected or not is_prose(gold)):
        answer = _value_in_prose(written, question, numeric=bool(expected))
    if not answer:
        return False
    if expected is None:
        return _compare_expressions(gold, answer, question)
    variables = {found[1] for side in (gold, answer) if (found := _ASSIGNED.match(side))}
    if len(variables) > 1 or INEQUALITY.search(answer) or r"\pm" in answer:
        return False
    parts = [answer] if quantity(answer) else _parts(answer)
    return _compare_numbers(expected, [stated_values(part, gold, question) for part in parts])


def repeats_question(gold: str, answer: str, question: str) -> bool:
    """Whether the answer only copies the expression that the question asks to work out."""
    if is_text(gold):
        return False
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


def _is_truth(gold: str) -> bool:
    return tidy(gold).lower() in _TRUTH


def _moment(text: str) -> str:
    """Normalises a date or a time, so that 03:30 p.m. equals 3:30 PM."""
    return re.sub(r"(?<!\d)0(?=\d)|[ .]", "", text.lower())


def _value_in_prose(sentence: str, question: str, numeric: bool) -> str:
    """Returns the one value that a sentence asserts, or an empty string."""
    working, sign, _ = sentence.rpartition("=")
    spans = [span for span in expressions(sentence) if span.end > len(working + sign)]
    if numeric:  # in "the smallest $k$ is 21", k is no candidate
        spans = [span for span in spans if re.search(r"\d", span.text)]
    values = {tidy(span.text) for span in spans}
    if len(values) != 1 or HEDGE.search(sentence) or len(_parts(working)) > 1:
        return ""
    return "" if is_denied(sentence, spans[-1], question) else values.pop()


def _parts(text: str) -> list[str]:
    """Splits a list at each comma, semicolon, "or" and "and" that is outside brackets."""
    parts, start, depth = [], 0, 0
    for token in _SEPARATOR.finditer(text):
        if not token[1]:
            depth += 1 if token[0] in "([{" else -1
        elif depth == 0:
            parts.append(text[start : token.start()])
            start = token.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


def _compare_numbers(expected: Quantity, listed: list[list[str]]) -> Comparison:
    """Checks that every side of every listed equation has the expected value."""
    if not listed or not all(listed):
        return False
    undecided = []
    for sides in listed:
        if not _number(sides[-1]) and _SUM.fullmatch(squeeze(sides[-1])):
            return False  # a sum that is not worked out is not its result
        for side in sides:
            if given := _number(side):
                if not same_quantity(expected, given):
                    return False
            elif not side or _BASE.fullmatch(squeeze(side)) or _INTERVAL.search(side):
                return False
            else:
                undecided.append(without_unit(side))
    return (_latex(expected), *undecided) if undecided else True


def _number(side: str) -> Quantity | None:
    return quantity(re.sub(r"(?<=\d)(?=[mgsh]$)", " ", side))  # here the m of 18m is a unit


def _latex(number: Quantity) -> str:
    """Writes a decimal with its places, so that SymPy can tell how it was rounded."""
    value = number.value / 100 if number.percent else number.value
    places = number.places or 0
    if places > 0 and not number.percent and abs(value) * 10**places >= 10**5:
        return format(Decimal(f"{value * 10**places}e-{places}"), "f")
    if number.places is None and value.denominator > 10**8:  # a float that is no simple fraction
        return format(Decimal(value.numerator) / value.denominator, "f")
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _compare_expressions(gold: str, answer: str, question: str) -> Comparison:
    if INEQUALITY.search(answer):
        if not INEQUALITY.search(gold) and not _INTERVAL.search(gold):
            return False
    elif RELATION.search(answer) and not RELATION.search(gold) and not INEQUALITY.search(gold):
        listed = [stated_values(part, gold, question) for part in _parts(answer)]
        if not all(listed):
            return False
        if len(listed) == 1 and variables(gold) and len(listed[0]) > 1:
            return gold, *listed[0]
        answer = ", ".join(sides[-1] for sides in listed)
    gold, answer = without_unit(gold), without_unit(answer)
    if squeeze(gold) == squeeze(answer):
        return True
    if _BASE.fullmatch(squeeze(gold)) or _BASE.fullmatch(squeeze(answer)):
        return False  # math-verify ignores the base
    if is_prose(gold) and gold.casefold() == answer.casefold():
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
