"""Normalises the notation of answers and parses numbers with units, without SymPy."""

import re
from dataclasses import dataclass
from decimal import Context
from fractions import Fraction

LONGEST = 500  # characters; longer answers are compared only as text

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"²": "^2", "³": "^3", "½": " 1/2", "¼": " 1/4", "¾": " 3/4", "≤": r"\le ", "≥": r"\ge "}
    | {"±": r"\pm ", "∪": r"\cup ", "~": " ", "`": "", "≠": r"\ne ", "≈": r"\approx "}
    | {"⩽": r"\le ", "⩾": r"\ge ", "\u2009": " ", "\u202f": " ", "\xa0": " "}
)
_FONTS = (
    r"text(?:bf|it|rm|sf|tt|sc|up|normal|color\{\w+\})?|math(?:rm|bf|it|sf|tt|normal)"
    r"|[mh]box|boldsymbol|bm|pmb|emph|underline"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\[,;: ])(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\[,;:! ]|\\q?quad|\\displaystyle|\\(?:left|right)(?![a-z])\.?", " "),
        (r"(?<!\\)\\[()\[\]]|\\?[$€£¥]|(?<![\w)])\*\*|\*\*(?![\w(])", ""),
        (r"\\(?:text|mathrm)\{ ?m\}", " metres"),
        *[(rf"\\(?:{_FONTS})\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}", r" \1")] * 2,  # they may nest
        (r"\\(?:bf|rm|it|[lL]arge|textstyle)(?![a-z])|\\color\{\w+\}|\\(?=[_&#])", ""),
        (r">=|\\geq(?:slant)?", r"\\ge "),
        (r"<=|\\leq(?:slant)?", r"\\le "),
        (r"(?<!\d)!=|=/=|/=|<>|\\neq|\\not ?=", r"\\ne "),  # 5!=120 is a factorial
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))", r"\\frac{\1\2}{\3\4}"),
        (r"(?:√|(?<!\\)\bsqrt|(?<=\d)sqrt)\s*(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"(?<![\\a-z])pi\b", r"\\pi"),
        (r"\^\s*\{?\\circ\}?|\\degree|°", " degrees "),
        (r"\\%|\bper ?cent\b", "%"),
        (r"(?i)^\s*(?:the )?(?:final |correct )?answer(?: is:?|:)", ""),
        (r"\s+", " "),
        (r"(?i)^ ?negative (?=\d)", "-"),
        (r"\\(?:lor|vee)\b", " or "),
    ]
]
_QUANTITY = re.compile(
    r"(?:[a-zA-Z] ?= ?)?(?P<sign>[-+]?) ?(?:"
    r"(?:(?P<whole>\d+)(?: |(?=\\)))?"
    r"(?:\\frac\{(?P<top>-?\d+)\}\{(?P<bottom>\d+)\}|(?P<over>\d+) ?/ ?(?P<under>\d+))"
    r"|(?P<decimal>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
    r"(?:[eE](?P<e>[-+]?\d{1,3})| ?(?:\\times|\\cdot|\*|x) ?10\^\{?(?P<power>[-+]?\d{1,3})\}?)?"
    r")(?P<percent> ?%)?(?P<unit> ?[a-zA-Z][a-zA-Z /.'-]*(?:\^\{?[23]\}?)?)?"
)
_VARIABLE = re.compile(r"(?<![a-zA-Z\\])[a-zA-Z]{1,2}(?![a-zA-Z])")
_NOT_VARIABLE = re.compile(
    r"(?<=\d)(?: ?x ?(?=\d)| ?(?:[cmk]m|k?g|ft|in|lb|oz|ml|hr|of)\b| [mhs]\b)"
)
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SPELLINGS = (
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre"
    "|in inch inches|ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|lb pound"
    "|oz ounce|ml milliliter millilitre|l liter litre|s sec second|min minute|h hr hour|day"
    "|week|month|year|dollar usd|cent|deg degree|rad radian|mph|am|pm|st|nd|rd|th"
)
_UNITS = {
    name + plural: names.split()[0]
    for names in _SPELLINGS.split("|")
    for name in names.split()
    for plural in ("", "s")
}
_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_SMALL = _COUNTING.split()
HEDGE = re.compile(
    r"\b(?:or|not|nor|never|cannot|n?either|maybe|perhaps|possibly|except|unless|also"
    r"|(?:more|less|greater|fewer|other) than|at (?:least|most))\b|n['’]t",
    re.I,
)
# Words after a number that change its value or reject it, and so cannot be part of its unit.
_NOT_UNITS = {"squared", "cubed", "factorial", "half", "halves", "thirds", "quarters", "fifths"}
_NOT_UNITS |= {"tenths", "hundredths", "plus", "minus", "zero", "wrong", "incorrect"}


@dataclass(frozen=True, slots=True)
class Quantity:
    """A number as an answer writes it."""

    value: Fraction
    percent: bool = False
    unit: str | None = None  # the unit's short name, if the unit is known
    places: int | None = None  # the number of decimal places, if it may have been rounded


def tidy(answer: str) -> str:
    """Removes delimiters, fonts and currency signs, and gives each symbol one spelling."""
    text = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(". ")


def squeeze(tidied: str) -> str:
    """Removes spaces for a textual comparison, except between digits: 1 1/2 is not 11/2."""
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", tidied)
    text = re.sub(r"\\times|\\cdot(?!s)|(?<=\d) ?x ?(?=\d)", "*", text).replace(r"\div", "/")
    text = re.sub(r"([_^])\{(\d+)\}", r"\1\2", text)
    return re.sub(r"(?<!\d) +| +(?!\d)", "", text)


def quantity(tidied: str) -> Quantity | None:
    """Parses an integer, decimal, fraction or percentage, which a unit may follow."""
    if tidied.lower() in _SMALL:
        return Quantity(Fraction(_SMALL.index(tidied.lower())))
    if not (found := _QUANTITY.fullmatch(tidied)):
        return None
    places = None
    if decimal := found["decimal"]:
        exponent = int(found["e"] or found["power"] or 0)
        value = Fraction(decimal.replace(",", "")) * Fraction(10) ** exponent
        places = len(decimal.partition(".")[2]) - exponent
        if "." in decimal and 15 <= len(decimal.replace(".", "").lstrip("0")) <= 17 and places > 7:
            value, places = _without_float_error(value), None
    elif bottom := int(found["bottom"] or found["under"]):
        value = int(found["whole"] or 0) + Fraction(int(found["top"] or found["over"]), bottom)
    else:
        return None

    unit = found["unit"] or ""
    words = re.findall(r"[a-z]+", unit.lower())
    if words and not _is_unit(unit, words):
        return None
    while words and words[0] in _SCALES:
        value, places = value * _SCALES[words.pop(0)], None
    value = -value if found["sign"] == "-" else value
    return Quantity(value, bool(found["percent"]), _UNITS.get(words[0]) if words else None, places)


def without_unit(tidied: str) -> str:
    """Removes known units from the end of an expression. A single letter stays, as a variable."""
    words = tidied.split(" ")
    while len(words) > 1 and len(last := re.sub(r"\^\{?[23]\}?$", "", words[-1]).lower()) > 1:
        if last not in _UNITS and last not in ("square", "cubic", "unit", "units"):
            break
        words.pop()
    return " ".join(words)


def variables(expression: str) -> set[str]:
    """Returns the letters that stand for unknowns, which excludes words, units and x for times."""
    return set("".join(_VARIABLE.findall(_NOT_VARIABLE.sub(" ", expression))))


def _without_float_error(value: Fraction) -> Fraction:
    """Recovers the number that a printed float stands for: 0.30000000000000004 is 3/10."""
    simple = value.limit_denominator(10**5)
    if abs(simple - value) <= abs(value) / 10**14:
        return simple
    return Fraction(Context(prec=14).divide(value.numerator, value.denominator))


def _is_unit(unit: str, words: list[str]) -> bool:
    """Whether the letters are a unit, as in 5cm, 5 m and 5 eggs, and not variables, as in 5ab."""
    if HEDGE.search(unit) or _NOT_UNITS.intersection(words):
        return False
    if unit.startswith(" "):
        return words[0] in _UNITS or len(words[0]) > 2 or len(words) > 1
    return words[0] in _UNITS and len(words[0]) > 1


def same_quantity(first: Quantity, second: Quantity) -> bool:
    """Whether the values agree. Either side may omit its unit or its percent sign."""
    if first.unit and second.unit and first.unit != second.unit:
        return False
    if _same_value(first, second, 1):
        return True
    if first.percent == second.percent:
        return False
    return _same_value(first, second, 100) if first.percent else _same_value(second, first, 100)


def _same_value(first: Quantity, second: Quantity, scale: int) -> bool:
    """Whether first = second * scale. A fraction may be rounded to six or more digits."""
    gap = abs(first.value - second.value * scale)
    if gap == 0 or (first.places is None) == (second.places is None):
        return gap == 0
    rounded, size = (first, 1) if first.places is not None else (second, scale)
    step = Fraction(10) ** -(rounded.places or 0)
    return step < 1 and abs(rounded.value) >= step * 10**5 and gap <= step * size / 2
