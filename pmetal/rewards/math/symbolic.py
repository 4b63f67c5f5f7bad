"""Compares expressions with math-verify and SymPy. Both can hang, so this runs in a worker."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

_ROUNDING = 5e-6  # the largest relative error of a decimal with six significant digits
_DECIMAL = re.compile(r"-?(\d*)\.(\d+)")
# The caller has removed the units. If math-verify did so too, it would remove the t of 2t.
_NORMALISATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
)


def load() -> Callable[[tuple[str, ...]], bool]:
    """The worker's entry point. Warms up the parser, so that no answer is timed with it cold."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off
    equal((r"\frac{x}{2} + \sqrt{4}", "0.5x + 2"))
    return equal


def equal(expressions: tuple[str, ...]) -> bool:
    """Whether every further LaTeX expression equals the first, which is the gold answer."""
    return all(_equal(expressions[0], answer) for answer in expressions[1:])


def _equal(gold_latex: str, answer_latex: str) -> bool:
    gold, answer = _parse(gold_latex), _parse(answer_latex)
    if gold is None or answer is None or _differ_in_value(gold, answer):
        return False
    if _rounds_to(answer, gold_latex) or _rounds_to(gold, answer_latex):
        return True
    return verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None)


@functools.lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    latex = re.sub(r",? (?:or|and) ", ", ", latex).replace("%", r"\%")
    found = parse(
        rf"\boxed{{{latex}}}",
        [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALISATION)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _rounds_to(value: Any, latex: str) -> bool:
    """Whether `latex` is the value, rounded to a decimal of six or more significant digits."""
    decimal = _DECIMAL.fullmatch(latex)
    if not decimal or len((decimal[1] + decimal[2]).lstrip("0")) < 6:
        return False
    if not (isinstance(value, sympy.Expr) and value.is_number and value.is_real):
        return False
    rounded = sympy.Rational(latex)
    tolerance = max(sympy.Rational(1, 2 * 10 ** len(decimal[2])), abs(rounded) / 10**15)
    return bool(abs(value.evalf(30) - rounded) <= tolerance)


def _differ_in_value(gold: Any, answer: Any) -> bool:
    """Whether the two differ numerically at one point.

    This rejects most wrong answers without a slow `simplify`. It also tells apart tiny values,
    which math-verify would round to 0.
    """
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in (gold, answer)):
        return False
    if any(side.has(sympy.UnevaluatedExpr) for side in (gold, answer)):  # a percentage
        return False
    symbols = gold.free_symbols | answer.free_symbols
    names = sorted({symbol.name.lower() for symbol in symbols})
    point = {s: sympy.Rational(13 + 7 * names.index(s.name.lower()), 17) for s in symbols}
    try:
        first, second = (complex(side.evalf(30, subs=point)) for side in (gold, answer))
    except (TypeError, ValueError, ArithmeticError, AttributeError):
        return False
    return abs(first - second) > _ROUNDING * max(abs(first), abs(second)) + 1e-100
