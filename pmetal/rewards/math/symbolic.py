"""Equality by math-verify and sympy. Either can hang, so this runs only in a worker."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify

_ROUNDING = 5e-6  # relative; what a decimal of six digits may be off by
# Units are off: they are gone by now, and math-verify would take the t of 2t for one.
_NORMALISATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
)


def load() -> Callable[[tuple[str, str]], bool]:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarms are off
    equal((r"\frac{x}{2} + \sqrt{4}", "0.5x + 2"))  # so that no answer is timed with a cold parser
    return equal


def equal(pair: tuple[str, str]) -> bool:
    gold, answer = map(_parse, pair)
    if gold is None or answer is None or _differ_in_value(gold, answer):
        return False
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


def _differ_in_value(gold: Any, answer: Any) -> bool:
    """Settles most wrong answers without `simplify`, and tiny ones, which it would round to 0."""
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
