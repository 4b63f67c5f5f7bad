"""Reads the value that an equation or an approximation states, as in `x = 5`."""

import re
from fractions import Fraction

from pmetal.rewards.math.notation import quantity, squeeze, tidy, variables

INEQUALITY = re.compile(r"(?<![-=])>|<|\\(?:[lg][et]|ne|not|notin|ll|gg|n[lg]eq|neg)(?![a-z])")
RELATION = re.compile(r"=|\\(?:approx|simeq|sim)(?![a-z])")
# A name is one variable, a function's value, a tuple of variables, a segment or angle, or words.
_SYMBOL = r"(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{[^{}]*\}|_ ?\w+)?'*"
_NAME = re.compile(
    rf"(?:{_SYMBOL}(?:\^\{{-1\}})? ?(?:[(\[][^=]*[)\]])?|\((?:{_SYMBOL}, ?)+{_SYMBOL}\)"
    r"|(?:m? ?\\(?:angle|triangle) ?)?\[?[A-Z]{1,4}\]?|\\(?:overline|vec|hat|bar)\{\w+\}|\\lim.*"
    r"|(?!sin|cos|tan|log|exp)[a-zA-Z]{3}[a-zA-Z' ]*|(?i:so|is) [a-zA-Z])?"
)
# These look like names, but compute with a variable: \sin(x), x(x + 1) and "twice x".
_CALCULATED = re.compile(
    r"^\\(?:sqrt|sin|cos|tan|log|ln|exp)(?![a-z])|^([a-z]) ?\(.*\1|\b(?i:twice|half|root|squared)\b"
)
_ASKS_ROUNDING = re.compile(r"\b(?:round|nearest|decimal|approximat|estimat|significant)", re.I)


def stated_values(answer: str, gold: str, question: str) -> list[str]:
    """Returns the sides of an equation that give its value, which must all equal the gold.

    The result is empty if the equation does not state a value: `2x = 5` does not, unless the
    question asks for 2x. Of `exact ≈ rounded`, the exact side counts, unless the question asks for
    a rounded value.
    """
    answer = re.sub(r"^P ?\([^()]*\)", "P", answer)  # the = of P(X = 1) separates no sides
    *left, last = (side.strip() for side in RELATION.split(answer))
    if not left:
        return [last]
    signs = RELATION.findall(answer)
    if _is_name(left[0]) or _is_asked(left[0], question):
        left, signs = left[1:], signs[1:]
    elif variables(left[0]) and not quantity(left[0]):
        return [left[0], last] if variables(gold) and not quantity(gold) else []
    sides = [*left, last]
    exact = next((at for at, sign in enumerate(signs) if sign != "="), None)
    if exact is not None:
        if _are_far_apart(sides[exact], sides[exact + 1]):
            return []
        is_rounded = _ASKS_ROUNDING.search(question) and squeeze(sides[exact]) != squeeze(gold)
        sides = sides[exact + 1 :] if is_rounded else sides[: exact + 1]
    # The last step is checked if it is plain arithmetic, so that 17 = 18 states neither value.
    return [side for side in sides[-2:-1] if re.fullmatch(r"[-+*/()\d. ]+", side)] + sides[-1:]


def _is_name(side: str) -> bool:
    return bool(_NAME.fullmatch(side)) and not _CALCULATED.search(side)


def _is_asked(side: str, question: str) -> bool:
    """Whether the question holds this expression on its own, and not as a part of an equation."""
    alone = rf"(?<![-+*/^=\d]){re.escape(squeeze(side))}(?![-+*/^=<>\d])"
    return bool(variables(side) and re.search(alone, squeeze(tidy(question))))


def _are_far_apart(exact: str, rounded: str) -> bool:
    """Whether two numbers differ by more than the second's last digit, and by more than 5%."""
    first, second = quantity(exact), quantity(rounded)
    if not first or not second or first.percent != second.percent:
        return False
    step = Fraction(10) ** -(second.places or 0)
    return abs(first.value - second.value) >= max(step, abs(first.value) / 20)
