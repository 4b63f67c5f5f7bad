"""Compares answers that are not mathematics: labels, phrases, JSON and code."""

import json
import re
from decimal import Decimal
from typing import Any

from pmetal.data.marks import CONTEXT
from pmetal.rewards.math.notation import HEDGE, LONGEST, quantity, tidy, without_unit

_PHRASE = re.compile(r"(?=.*[^\W\d_]{2})[^\W\d_]+(?:[-' ,.]+[^\W\d_]+)*")
# P1, H2O, N/A, C++ and 1.2.3, which SymPy would take for products, quotients and sums.
_LABEL = re.compile(
    r"[A-Za-z]+\d[A-Za-z\d]*|[A-Z]+(?:[-/][A-Z]+|-\d{2,})+|[A-Z](?:\+\+?|#|-)|v?\d+(?:\.\d+){2,}"
)
_WORD = re.compile(
    r"(?<![a-zA-Z])(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)|log|exp|and\b|abs\b|mod\b|inf|deg)"
    r"(?:[a-zA-Z]{4}|(?!abc)(?=[a-zA-Z]{0,2}[aeiouAEIOU])[a-zA-Z]{3})"
)
_LATEX = re.compile(r"\\[a-zA-Z]{2}|\^")
_HEDGED_BLOCK = re.compile(
    r"(?:\b(?:not|or|maybe|perhaps|alternatively|wrong)|n['’]t)(?: \w+)?\W*```"
    r"|```\W*(?:or|maybe|perhaps|alternatively|(?:th\w+ )?is wrong)\b",
    re.I,
)
_TOKEN = re.compile(r"""(?<!\w)('[^'\n]*'|"[^"\n]*")|\w+|\S""")


def is_text(gold: str) -> bool:
    """Whether the gold answer is compared as text, and never by its mathematical value."""
    if len(gold) > LONGEST or _is_structured(gold):
        return True
    gold = tidy(gold)
    if quantity(gold) or _LATEX.search(gold):
        return False
    return bool(
        _PHRASE.fullmatch(gold) or _LABEL.fullmatch(gold) or _WORD.search(without_unit(gold))
    )


def same_text(gold: str, answer: str) -> bool:
    """Compares JSON by value, several lines exactly, and one line ignoring case and spacing."""
    if _is_structured(gold):
        unescaped = re.sub(r"\\([{}_])", r"\1", answer)
        return parsed_json(gold) in (parsed_json(answer), parsed_json(unescaped))
    if "\n" in gold or max(len(gold), len(answer)) > LONGEST:
        return _lines(gold) == _lines(answer)
    gold, answer = tidy(gold), tidy(answer)
    words = _phrase if _PHRASE.fullmatch(gold) else _tokens
    return words(gold) in (words(answer), words(predicate(answer)))


def predicate(sentence: str) -> str:
    """Returns Evelyn from "The winner is Evelyn" or "Winner: Evelyn", unless it is hedged."""
    return sentence if HEDGE.search(sentence) else re.split(" is:? |: ", sentence)[-1]


def embedded_answer(reply: str, gold: str) -> str | None:
    """Returns the reply's only code block, or the JSON that ends it, unless it is hedged."""
    if len(pieces := reply.split("```")) == 3:
        before, block, after = pieces
        answer = block.partition("\n")[2] or block  # the first line names the language
    elif _is_structured(gold) and (start := reply.find(gold.lstrip()[0])) >= 0:
        before, answer, after = reply[:start], reply[start:].rstrip(".` \n"), ""
    else:
        return None
    remarks = f"{before[-CONTEXT:]}```{after[:CONTEXT]}"
    return None if _HEDGED_BLOCK.search(remarks) else answer.strip()


def parsed_json(text: str) -> Any:
    """Returns the JSON object or array in a form for comparing, or None if the text is neither."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text, parse_int=_number, parse_float=_number, object_pairs_hook=_object)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _is_structured(gold: str) -> bool:
    """Whether it is JSON, except for a flat list of numbers, which may be an interval."""
    value = parsed_json(gold)
    if isinstance(value, list):
        return not all(isinstance(item, tuple) for item in value)
    return value is not None


def _number(text: str) -> tuple[Decimal]:
    return (Decimal(text),)  # wrapped, because Python finds 1 equal to true


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return dict(pairs)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _phrase(text: str) -> list[str]:
    words = re.findall(r"\w+|[+#<>=¬]|\\[a-z]+|^!", text.casefold())
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _tokens(text: str) -> list[str]:
    """Splits into words and signs. Quoted strings keep their case and spacing."""
    text = text.rstrip(";!")
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"*":
        text = text[1:-1]
    return [found[1] or found[0].casefold() for found in _TOKEN.finditer(text)]
