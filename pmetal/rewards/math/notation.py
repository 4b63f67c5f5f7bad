"""Reads the ways in which an answer is written, without sympy."""

import re
from dataclasses import dataclass
from fractions import Fraction

LONGEST = 500  # characters; a longer text is no short answer

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"²": "^2", "³": "^3", "½": " 1/2", "¼": " 1/4", "¾": " 3/4", "≤": r"\le ", "≥": r"\ge "}
    | {"±": r"\pm ", "∪": r"\cup ", "~": " ", "`": ""}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\[,;:! ]|\\q?quad|\\displaystyle|\\(?:left|right)(?![a-z])\.?", " "),
        (r"(?<!\\)\\[()\[\]]|\\?[$€£¥]|(?<![\w)])\*\*|\*\*(?![\w(])", ""),
        (r"\\(?:text|mathrm)\{ ?m\}", " metres"),
        (r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))", r"\\frac{\1\2}{\3\4}"),
        (r"(?:√|(?<!\\)\bsqrt|(?<=\d)sqrt)\s*(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
        (r"(?<![\\a-z])pi\b", r"\\pi"),
        (r"\^\s*\{?\\circ\}?|\\degree|°", " degrees "),
        (r"\\%|\bper ?cent\b", "%"),
        (r"(?i)^\s*(?:the )?(?:final |correct )?answer(?: is:?|:)", ""),
        (r"\s+", " "),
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
    r"\b(?:or|not|nor|either|(?:more|less|greater|fewer) than|at (?:least|most))\b|n't", re.I
)
_OPERATIONS = {"squared", "cubed", "factorial", "halves", "thirds", "quarters"}


@dataclass(frozen=True, slots=True)
class Quantity:
    value: Fraction
    percent: bool = False
    unit: str | None = None  # if it is a known one
    places: int | None = None  # after the point, if it was written as a decimal


def tidy(answer: str) -> str:
    """Without the delimiters, spacing, fonts and currency signs that leave its meaning alone."""
    text = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(". ")


def squeeze(tidied: str) -> str:
    """One spelling for comparing as text. A space between digits matters: 1 1/2 is not 11/2."""
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", tidied)
    text = re.sub(r"\\times|\\cdot(?!s)|(?<=\d) ?x ?(?=\d)", "*", text).replace(r"\div", "/")
    text = re.sub(r"([_^])\{(\d+)\}", r"\1\2", text)
    return re.sub(r"(?<!\d) +| +(?!\d)", "", text)


def quantity(tidied: str) -> Quantity | None:
    """A whole number, decimal, fraction or percentage, with any words that follow it."""
    if tidied.lower() in _SMALL:
        return Quantity(Fraction(_SMALL.index(tidied.lower())))
    if not (found := _QUANTITY.fullmatch(tidied)):
        return None
    places = None
    if decimal := found["decimal"]:
        exponent = int(found["e"] or found["power"] or 0)
        value = Fraction(decimal.replace(",", "")) * Fraction(10) ** exponent
        places = len(decimal.partition(".")[2]) - exponent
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
    """An expression less the known units that end it. A lone letter is taken for a variable."""
    words = tidied.split(" ")
    while len(words) > 1 and len(last := re.sub(r"\^\{?[23]\}?$", "", words[-1]).lower()) > 1:
        if last not in _UNITS and last not in ("square", "cubic", "unit", "units"):
            break
        words.pop()
    return " ".join(words)


def _is_unit(unit: str, words: list[str]) -> bool:
    """In 5x, 5ab and 5m the letters may be variables; in 5cm, 5 m and 5 eggs they are not."""
    if HEDGE.search(unit) or _OPERATIONS.intersection(words):
        return False
    if unit.startswith(" "):
        return words[0] in _UNITS or len(words[0]) > 2 or len(words) > 1
    return words[0] in _UNITS and len(words[0]) > 1


def same_quantity(first: Quantity, second: Quantity) -> bool:
    if first.unit and second.unit and first.unit != second.unit:
        return False
    if _same_value(first, second, 1):
        return True
    if first.percent == second.percent:
        return False
    return _same_value(first, second, 100) if first.percent else _same_value(second, first, 100)


def _same_value(first: Quantity, second: Quantity, scale: int) -> bool:
    """Whether first = second * scale. A decimal of six digits may stand for a fraction."""
    gap = abs(first.value - second.value * scale)
    if gap == 0 or (first.places is None) == (second.places is None):
        return gap == 0
    rounded, size = (first, 1) if first.places is not None else (second, scale)
    step = Fraction(10) ** -(rounded.places or 0)
    return step < 1 and abs(rounded.value) >= step * 10**5 and gap <= step * size / 2
