"""Reads the words around an answer, which may deny it or offer alternatives to it.

The patterns that are anchored at the answer see at most `CONTEXT` characters.
"""

import re

from pmetal.data.marks import CONTEXT, DOUBT, SENTENCE_END, TextSpan
from pmetal.rewards.math.expressions import expressions
from pmetal.rewards.math.notation import quantity, tidy

_MARKUP = re.compile(r"</?[a-z]{1,10}>|\\text\w{0,6}|\\[()\[\],;! ]|\\q?quad|[$*{}`\"]")
_NOT = r"(?:\b(?:not|never|cannot|nor|neither)|n['’]t)"
_NEGATION = re.compile(
    rf"(?:{_NOT}(?: (?:be|equal|to|the|answer|option|\w+ly))*"
    r"|\b(?:(?:any|every)thing but|except|other than|rather than|instead of|different from"
    r"|is no|nowhere near|unequal to|(?:wrong|incorrect) answer(?: is)?)"
    rf"|(?:{_NOT} (?:think|believe|say|sure|true|the case)|(?<!no )\bdoubt|\bno way"
    r"|\b(?:false|wrong|unlikely|impossible) (?:that|to say))(?: [\w'=]+){0,5}):?$",
    re.I,
)
# "Does not weigh 4" denies 4, but "those who do not play are 4" asserts it.
_NEGATED_VERB = re.compile(rf"{_NOT}(?: (?!(?:is|are|was|were|equals|so|but)\b)\w+){{1,3}}$", re.I)
_STRICT_BOUND = re.compile(
    r"(?:<|[^-=\s] ?>|(?<=is )up to|≠|!=(?<!\d!=)|\\(?:neq?|[lg]t|not ?=)"
    r"|\b(?:(?<!no )(?:more|less|fewer|greater|larger|smaller|bigger|higher|lower) than"
    r"|(?<!left )over|under|above|below|exceeds?))$",
    re.I,
)
_BOUND = re.compile(
    r"(?:[≤≥]|[<>]=|\\[lg]eq?(?:slant)?|\b(?:at (?:least|most)|no \w+ than|or equal to))$", re.I
)
_OPERATION = re.compile(
    r"(?:\b(?:negative|minus|twice|(?:root|half|square|cube|third|reciprocal|opposite) of)"
    r"|\\(?:pm|times|cdot|sqrt)|[±×]|\d ?[+/^])$",
    re.I,
)
_REJECTED = re.compile(
    r"(?:[\s.,;?]*(?:but |no, )?(?:that|this|which))? ?(?:is|was|would be)"
    r"(?: wrong| incorrect| too (?:small|large|big|low|high)"
    r"|(?: not|n['’]t) (?:right|correct|it|the answer))"
    r"| ?can(?:not|['’]t) be\b| ?(?:[<>≤≥≠]|!=|\\(?:[lg]eq?|neq?)\b|(?:[+/^×]|\\times) ?\d)"
    r"|\? ?no\b| ?(?:squared|cubed|factorial|and a half|below zero)\b"
    r"|(?: \w+)?,? or (?:more|less|fewer|greater|higher|lower|so|not|something)\b(?! \w+ly)",
    re.I,
)
_SIGN = re.compile(r"[ $=]-$")
# A box that touches these is a digit, a denominator or an exponent of some other value.
_VALUE_BEFORE = re.compile(r"(?:^-|(?:^|[ $=])\d+\.?|\\[dt]?frac(?:\{[^{}]*\})?\{|\^\{?)$")
_VALUE_AFTER = re.compile(r"[.,]?\d")
_ASKS_EXTREME = re.compile(
    r"\b(?:minim|maxim|least|most|(?:few|small|larg|great|high|low|short|long)est|need|must)", re.I
)
_ASKS_NEGATIVE = re.compile(_NOT, re.I)

_FILLER = (
    r"(?:[\s,:$*]|\\[(\[]|\b(?:it is|it's|is it|it|the answer is|that is|also|even|just|rather"
    r"|is|option|choice)\b|\b[a-z] ?=){0,12}"
)
_DOUBT_BEFORE = re.compile(rf"(?:{DOUBT})(?! is\b){_FILLER}$", re.I)
_OR_BEFORE = re.compile(r"[$ ]*(?P<unit>[a-z]+)?,? or (?P<variable>[$ ]*[a-z] ?=)?[$ ]*", re.I)
_DOUBT_AFTER = re.compile(
    rf"(?:{DOUBT}|\b(?:answer is|actually|i mean)\b|^(?:[\s$*,.(}}]|\\[)\]]|\\text\{{){{0,12}}"
    rf"(?:[a-z]{{1,20}}[ ,(]{{1,3}})?or\b){_FILLER}",
    re.I,
)
_STATED = re.compile(r"\banswer is:? $")
_CONTINUES = re.compile(r"[\w=≈]")
_ALSO_POSSIBLE = re.compile(r"(?<= )(\S{1,40}) (?:is|would be) also (?:possible|right|correct)")
_WORD_ANSWER = re.compile(r"\(?[A-Z]\b(?!['’]| [a-z])\)?|[\w-]+(?=[$*)]*(?:[.?!\n]|$))")
_UNIT = re.compile(r"[$ ]*([a-z]*)")


def is_denied(reply: str, answer: TextSpan, question: str = "") -> bool:
    """Whether the reply negates the answer, gives it as a bound, or changes its value in words."""
    *earlier, before = SENTENCE_END.split(reply[max(0, answer.start - CONTEXT) : answer.start])
    is_box = reply.startswith("\\", answer.start)
    if _SIGN.search(before) or (is_box and _is_part_of_value(before, reply, answer.end)):
        return True
    before = _plain(before)
    if not before and _NEGATION.search(_plain(" ".join(earlier))):  # the answer is on its own line
        return True
    after = re.sub(r" +", " ", _MARKUP.sub(" ", reply[answer.end : answer.end + CONTEXT]))
    if _BOUND.search(before):  # "at least 5" does answer a question that asks for a minimum
        return not _ASKS_EXTREME.search(question)
    if _NEGATED_VERB.search(before) and not _ASKS_NEGATIVE.search(question):
        return True
    patterns = (_NEGATION, _STRICT_BOUND, _OPERATION)
    return any(pattern.search(before) for pattern in patterns) or bool(_REJECTED.match(after))


def alternatives(reply: str, first: TextSpan, last: TextSpan, verbal: bool) -> list[TextSpan]:
    """Returns the other candidates that the reply offers before `first` or after `last`."""
    before, after = reply[max(0, first.start - CONTEXT) : first.start], reply[last.end :]
    unit = _unit(after)
    found = _words_before(before) if verbal else _values_before(before, unit)
    if also := _ALSO_POSSIBLE.search(after):
        found += expressions(also[1])
    for doubt in _DOUBT_AFTER.finditer(after):
        rest = after[doubt.end() : doubt.end() + CONTEXT]
        if verbal and (word := _WORD_ANSWER.match(rest)):
            found.append(TextSpan(*word.span(), word[0]))
        elif (values := expressions(rest)) and values[0].start == 0:
            # "2 hours, or 120 minutes" restates the answer in another unit.
            is_restated = doubt[0].rstrip("$ ").endswith("or") and unit
            if not is_restated or _unit(rest[values[0].end :]) in ("", unit):
                found.append(values[0])
        if len(found) > 8:
            break
    return found


def _is_part_of_value(before: str, reply: str, end: int) -> bool:
    return bool(_VALUE_BEFORE.search(before) or _VALUE_AFTER.match(reply, end))


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())


def _values_before(before: str, unit: str) -> list[TextSpan]:
    if doubt := _DOUBT_BEFORE.search(before):
        return expressions(before[: doubt.start()])[-1:]
    # A plain "or" may only continue a calculation, as in "2x = 10, or x = 5".
    for value in expressions(before)[-1:]:
        # "The answer is 3, \boxed{5}" gives two values, and "is 2 + 3 = \boxed{5}" gives one.
        if _STATED.search(before, 0, value.start) and not _CONTINUES.search(before, value.end):
            return [value]
        link = _OR_BEFORE.fullmatch(before, value.end)
        if not link or (link["unit"] or unit) != unit or not quantity(tidy(value.text)):
            continue
        left = _MARKUP.sub("", before[: value.end]).replace(" ", "")
        if not link["variable"] or _MARKUP.sub("", link["variable"]).replace(" ", "") in left[-12:]:
            return [value]
    return []


def _words_before(before: str) -> list[TextSpan]:
    doubt = _DOUBT_BEFORE.search(before) or re.search(rf"\bor\b{_FILLER}$", before)
    word = doubt and re.search(r"([\w-]+)\W*(?:(?i:or|but|it)\W+)*$", before[: doubt.start()])
    return [TextSpan(*word.span(1), word[1])] if word else []


def _unit(after: str) -> str:
    found = _UNIT.match(after)
    return found[1] if found and found[1] != "or" else ""
