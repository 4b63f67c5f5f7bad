"""Finds the numbers and mathematical expressions in prose, in time linear in the text."""

import re
from collections.abc import Iterator

from pmetal.data.marks import TextSpan
from pmetal.rewards.math.notation import variables

_DISPLAY = r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
# Two prices, as in "$5 and $6" or "$ 5 and $ 6", do not enclose a formula.
_INLINE = (
    r"(?<!\\)\$(?![\d,.]+ [A-Za-z]{2})(?:[^$\n\\]|\\.){1,300}(?<! )\$(?!\d)"
    r"|(?<![\\\d])\$(?>(?:\\text\{[^{}$]{0,40}\}|\\[a-zA-Z]{1,20}|(?![a-z]{3})[^$\n]){1,300})"
    r"\$(?! ?\d)"
)
_NUMBER = r"(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|\.\d+"
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}\}"
_ATOM = (
    rf"(?:\d{{1,20}} )?\d{{1,40}}/\d{{1,40}}(?![\d.,]\d)|\\?[$€£]?(?:{_NUMBER})"
    rf"|\\[a-z]+(?:{_ARGUMENT}){{1,2}}|\\pi\b"
    r"|(?:\\|\b)(?:sqrt|[dt]?frac|log|ln|exp|sin|cos|tan) ?(?=[\d(])"
    rf"|[π√]|[(\[](?=[^()\[\]]{{0,80}}\d)[-+*/^.,\d a-z\\]{{1,80}}[)\]]"
    rf"|(?<![A-Za-z'’])[a-z](?![A-Za-z'’])"
)
_OPERATOR = r" ?(?:[-+*/×÷^−]|\\times|\\cdot) ?|:(?=\d)"
_EXPRESSION = (
    rf"(?:(?<![\w)])[-−–±]|\b[Nn]egative )?(?<![\d.])(?:{_ATOM})"
    rf"(?>(?:(?:{_OPERATOR})?(?:{_ATOM}|{_ARGUMENT})){{0,40}})"
    r"(?: ?\\?%| percent| hundred| thousand| [mb]illion|[A-Za-z²³½¼¾]+)?"
)
# A name with digits, such as H2O, x_2 or COVID-19, is consumed so that its digits are no number.
_NAME = r"(?<![\\A-Za-z])(?!sqrt|log|ln|sin|cos|tan)(?:[A-Z]|[A-Za-z]{2,30}-?|[A-Za-z]{1,30}_)\d\w*"
_TAG = r"</?(?:[biup]|em|strong)>"  # consumed too, or <b>4 would be the inequality b > 4
_MATHS = re.compile(
    rf"(?P<delimited>{_DISPLAY}|{_INLINE})|(?P<name>{_NAME}|{_TAG})|{_EXPRESSION}", re.S
)
_INEQUALITIES = ("<", ">", "<=", ">=", "≤", "≥", "!=", "≠")
_VALUE = re.compile(r"\d|\\pi|π")
_ASIDE = re.compile(r"[(\[].*[a-z]{2}.*[)\]]")


def expressions(text: str) -> list[TextSpan]:
    """Returns each expression that holds a number or stands between maths delimiters.

    A relation's left side is included if it has an unknown: 2x = 5 and x > 5 do not state 5.
    """
    spans: list[TextSpan] = []
    previous = None
    for found in _MATHS.finditer(text):
        if found["delimited"] or (not found["name"] and _VALUE.search(found[0])):
            if previous and _is_left_side(previous, found):
                if spans and spans[-1].start == previous.start():
                    spans.pop()
                start, end = previous.start(), found.end()
                spans.append(TextSpan(start, end, text[start:end]))
            else:
                spans += [TextSpan(*inner.span(), inner[0]) for inner in _inside_aside(found)]
        previous = found
    return spans


def _is_left_side(left: re.Match[str], right: re.Match[str]) -> bool:
    sign = left.string[left.end() : right.start()].strip()
    is_relation = sign in _INEQUALITIES or (sign == "=" and len(left[0]) > 1)
    return is_relation and bool(variables(left[0]))


def _inside_aside(found: re.Match[str]) -> Iterator[re.Match[str]]:
    """Yields the match itself or, if it is a remark in brackets, the numbers in that remark."""
    if found["delimited"] or "\\" in found[0] or not _ASIDE.fullmatch(found[0]):
        return iter([found])
    inner = _MATHS.finditer(found.string, found.start() + 1, found.end() - 1)
    return (match for match in inner if not match["name"] and re.search(r"\d", match[0]))
