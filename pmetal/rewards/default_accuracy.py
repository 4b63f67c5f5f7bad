"""The `accuracy` reward as a default, which refuses tasks whose prompts state the gold answer.

In Countdown, for example, the prompt says "make 23", the row's `target` is 23, and the answer is an
expression. `accuracy` would give 1 for repeating the target, and 0 for solving the problem.
"""

import re
from collections.abc import Mapping, Sequence

from pmetal.data.conversation import text_of
from pmetal.errors import InputError
from pmetal.records import Problem
from pmetal.rewards.math.accuracy import Accuracy

_ROWS_READ = 200
_REFUSED_SHARE = 0.8
_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:\.\d+)?")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_NUMBER_LIST = re.compile(r"[\[(][-\d.,\s]+[\])]")  # as Python prints one, or a table stores it
_ASKS_FOR_EXPRESSION = re.compile(
    r"\b(?:expression|equation|formula|operators|operations|arithmetic|combine|once)\b"
    r"|\+\W{0,2}-|\bus(?:e|ing) (?:the numbers )?\[?\d+,? \d"
)
_BEFORE_TARGET = (
    r"\b(?:make|reach(?:es)?|get|obtain|produces?|yields?|gives?|equals?|equal to|evaluates? to"
    r"|results? in|arrive at|(?:target|goal|value|result)(?: number| value| sum)?(?: is| of)?)"
    r"(?: the| a| exactly| target| number| value| total| of)*[\s:=$*\"'(]{1,4}"
)
_BEFORE_REQUIRED_WORDS = (
    r"\b(?:write|compose|generate|create)\b[^.?!\n]{0,200}?"
    r"\b(?:contain|includ|us|end|start|begin|rhym)(?:e|s|es|ing|ning)?(?: with)?"
    r" the (?:word|phrase|keyword)[\s:\"'“]{1,3}"
)


class DefaultAccuracy(Accuracy):
    """`accuracy`, when it is used only because the user named no reward."""

    _has_accepted_task = False

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        # Later calls bring held-out rows of the same task, which may be too few to judge by.
        if not self._has_accepted_task:
            _refuse_stated_targets(problems)
            self._has_accepted_task = True
        return await super().check(problems)


def _refuse_stated_targets(problems: Sequence[Problem]) -> None:
    with_gold = [problem for problem in problems if problem.gold is not None]
    sample = with_gold[:: max(1, len(with_gold) // _ROWS_READ)]
    stated = [problem for problem in sample if gold_is_stated_target(problem)]
    if stated and len(stated) >= _REFUSED_SHARE * len(sample):
        raise InputError(
            f"{stated[0].origin}: the gold answer {stated[0].gold!r:.60} is the target that its "
            "own prompt sets, and the other rows are alike. The default reward, accuracy, would "
            "give full marks for repeating it. Give --reward file.py:function to check the "
            "solution, or name the column of solutions with --response-column. If the gold really "
            "is the answer, give --reward accuracy."
        )


def gold_is_stated_target(problem: Problem) -> bool:
    """Tells whether the prompt gives the gold as something to reach.

    It is not enough that the prompt contains the gold. That is normal for multiple choice, lists of
    labels, reading comprehension and comparisons.
    """
    gold = (problem.gold or "").casefold()
    text = "\n".join(text_of(m.get("content") or "") for m in problem.messages).casefold()
    if not _NUMBER.fullmatch(gold):
        return gold in text and bool(re.search(_BEFORE_REQUIRED_WORDS + re.escape(gold), text))
    gold, text = gold.removesuffix(".0"), _THOUSANDS_COMMA.sub("", text)
    numbers = set(_NUMBER.findall(text))
    if gold not in numbers:
        return False
    as_target = re.search(rf"{_BEFORE_TARGET}{re.escape(gold)}(?!\.?\d)", text)
    if as_target and _ASKS_FOR_EXPRESSION.search(text):
        return True
    # In any language: a column lists the numbers to use, and the prompt gives the gold beside them.
    cells = (str(v) for v in problem.columns.values() if isinstance(v, str | list | tuple))
    lists = (_NUMBER.findall(cell) for cell in cells if _NUMBER_LIST.fullmatch(cell))
    return any(len(given) > 2 and numbers - set(given) == {gold} for given in lists)
