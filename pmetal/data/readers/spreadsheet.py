"""Reads answers as spreadsheets save them: with local number formats, or damaged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pmetal.data.rows import BadRow

_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sept?|Oct|Okt|Nov|Dec|Dez)"
_ERROR = re.compile(
    r"#(N/A|NV|NAME\?|(REF|VALUE|NUM|NULL|DIV/0|SPILL|CALC|ERROR|WERT|BEZUG|ZAHL)!)|Err:5\d\d"
)
_DAMAGE = {
    re.compile(r"-?\d([.,]\d+)?E\+(1[1-9]|[2-9]\d)"): "a spreadsheet has rounded the answer to {}",
    re.compile(r"#{4,}"): "a spreadsheet saved {} for an answer that was too wide for its column",
    re.compile(rf"\d\d?-{_MONTH}|\d\d\. {_MONTH}|{_MONTH}-\d\d?", re.IGNORECASE): (
        "a spreadsheet has turned the answer into the date {}"
    ),
}
_MISSING = re.compile(r"n/?a|nan|null|tbd|[-?\u2013\u2014]", re.IGNORECASE)
_ACCOUNTING = re.compile(r"\([$€£]?(\d+|\d{1,3}(,\d{3})+(?=\.))(\.\d+)?\)|\d[\d,.]*-")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how exporters stop Excel from dropping leading zeros
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?(:? \(?\d+( \w+)?\)?)?|sum|summe|gesamt|average|mean|count):?",
    re.IGNORECASE,
)

# A number with its sign, currency and unit, in the groups (before, digits, after).
_QUANTITY = re.compile(
    r"([-+\u2212]?(?:[$€£] ?)?-?)(\d(?:[\d.,'\u2019 \xa0\u202f\u2009]*\d)?)"
    r"(\s?(?:[%‰$€£]|°[CF]?|[eE][-+]?\d+)|\s[^\W\d]{1,4}[²³]?(?:/\w{1,3})?|)"
)
_GROUPED = re.compile(r"[1-9]\d{0,2}(['\u2019 \xa0\u202f\u2009]\d{3})+([.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+|[1-9]\d{0,2}(\.\d{3}){2,}")
_DECIMAL_POINT = re.compile(r"[\d,]+\.\d+|\d+(,\d+){2,}")  # or commas that cannot be decimal marks
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MAYBE_LIST = re.compile(r"\d+,(0|[1-9]\d*)")


def check_prompt(cell: str) -> None:
    """Refuses a prompt that a spreadsheet took for a formula."""
    if _ERROR.fullmatch(cell.strip()):
        raise BadRow(f"the prompt is a spreadsheet's error, {cell}")


def is_total(cells: list[str]) -> bool:
    """Tells whether a row is a summary: a label such as "Total", and otherwise only numbers."""
    label, *rest = filter(None, map(str.strip, cells))
    return bool(_TOTAL.fullmatch(label)) and all(map(_QUANTITY.fullmatch, rest))


def is_number(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell.strip()))


@dataclass(frozen=True)
class AnswerFormat:
    """How one table writes its answers, as far as its first rows show."""

    has_semicolons: bool  # spreadsheets use this delimiter where the decimal mark is a comma
    decimal_mark: str | None  # None if the answers show neither mark, or both
    has_words: bool  # if so, "N/A" may be a label
    has_numbers: bool  # if so, "(3)" is no option's label

    @classmethod
    def infer(cls, answers: Sequence[str], delimiter: str) -> "AnswerFormat":
        marks = set()
        for match in filter(None, map(_QUANTITY.fullmatch, answers)):
            if not _is_ambiguous(match, delimiter == ";"):
                digits = _ungrouped(match[2])
                # Without a comma, 10.100.100.100 may as well be an IP address.
                if _DECIMAL_COMMA.fullmatch(digits) and ("," in digits or delimiter == ";"):
                    marks.add(",")
                elif _DECIMAL_POINT.fullmatch(digits):
                    marks.add(".")
        has_words = any(a[:1].isalpha() and not _MISSING.fullmatch(a) for a in answers)
        mark = marks.pop() if len(marks) == 1 else None
        return cls(delimiter == ";", mark, has_words, any(map(is_number, answers)))

    def read(self, cell: str) -> str:
        """Returns the answer with a decimal point, or raises `BadRow` if its value is in doubt."""
        answer = cell.strip()
        if answer.isdigit() or len(answer) > 60:
            return cell
        if text := _TEXT_FORMULA.fullmatch(answer):
            return text[1]
        if _ERROR.fullmatch(answer):
            raise BadRow(f"the answer is a spreadsheet's error, {answer}")
        for pattern, cause in _DAMAGE.items():
            if pattern.fullmatch(answer):
                raise BadRow(f"{cause.format(answer)}; format the column as text and retype it")
        if not self.has_words and _MISSING.fullmatch(answer):
            raise BadRow(f"the answer {answer!r} marks a missing value; fill or empty the cell")
        if self.has_numbers and _ACCOUNTING.fullmatch(answer):
            number = answer.strip("()-")
            raise BadRow(f"the answer {answer} could be -{number} or {number}; write which")
        if (match := _QUANTITY.fullmatch(answer)) and (digits := self._digits(match)) != match[2]:
            return match[1] + digits + match[3]
        return cell

    def _digits(self, match: re.Match[str]) -> str:
        digits = _ungrouped(match[2])
        if " " in match[2] and digits.isdigit() and not (self.has_semicolons or match[3]):
            return digits if self.decimal_mark == "," else match[2]  # it may be two numbers
        if not _is_ambiguous(match, self.has_semicolons):
            has_comma = bool(_DECIMAL_COMMA.fullmatch(digits))
            if not self.has_semicolons and "," not in digits:  # it may be an IP address
                has_comma = has_comma and self.decimal_mark == ","
        elif _MAYBE_THOUSANDS.fullmatch(digits):
            has_comma = self.decimal_mark == ","
            # The delimiter suggests a mark too. It must agree, unless a decimal point was seen.
            if has_comma != self.has_semicolons and self.decimal_mark != ".":
                whole, fraction = re.split("[.,]", digits)
                raise BadRow(
                    f"the answer {match[0]} could be {whole}.{fraction} or {whole}{fraction}; "
                    f"write {whole}.{fraction}0 for the first, or {whole}{fraction} for the second"
                )
        elif self.decimal_mark:
            has_comma = self.decimal_mark == ","
        else:
            readings = f"{digits.replace(',', '.')} or the list {digits.replace(',', ', ')}"
            raise BadRow(f"the answer {match[0]} could be {readings}; write the one that is meant")
        return digits.replace(".", "").replace(",", ".") if has_comma else digits


def _ungrouped(digits: str) -> str:
    """Removes the spaces or apostrophes between groups of thousands."""
    return re.sub(r"[^\d.,]", "", digits) if _GROUPED.fullmatch(digits) else digits


def _is_ambiguous(quantity: re.Match[str], has_semicolons: bool) -> bool:
    """Tells whether the mark could also separate thousands, or the two items of a list."""
    before, digits, after = quantity.groups()
    has_unit = bool(after or before.strip("-+\u2212"))
    could_be_list = not has_semicolons and not has_unit and _MAYBE_LIST.fullmatch(digits)
    return bool(_MAYBE_THOUSANDS.fullmatch(digits) or could_be_list)
