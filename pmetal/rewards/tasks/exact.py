"""The `exact` reward: 1 if the whole reply is the gold text, such as a label, and else 0."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pmetal.data.cells import cell_text
from pmetal.data.columns import CHAT, GOLD, plain_name, unpacked
from pmetal.data.row_view import SourceRow
from pmetal.data.rows import BadRow
from pmetal.errors import InputError
from pmetal.records import Group, Problem
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.tasks.replies import reply_of

logger = logging.getLogger(__name__)

_LABEL_COLUMNS = (
    *("label_text", "label", "labels", "category", "categories", "intent", "intents"),
    *("class", "sentiment", "topic", "tags"),
)
_ANSWER_COLUMNS = (*(name for name in GOLD if name != "label"), "answers")
_QUOTES = "\"'`‘’“”„«»「」"
_NO_LABEL = "none"
_MOST_LABELS = 256
_LONGEST_LABEL = 100  # characters

_ASK_FOR_ANSWER = "Reply with only the answer."
_ASK_FOR_ANSWERS = "Reply with only the answers, one on each line."
_ASK_FOR_LABEL = "Reply with only one of these labels:"
_ASK_FOR_LABELS = f"Reply with only the labels that apply, or with {_NO_LABEL}. The labels are:"


class Exact(Reward):
    """A problem's `reference` holds its golds. `gold_list` says whether any or all are wanted."""

    def __init__(self, gold_list: Literal["any", "all"] | None) -> None:
        self._gold_list = gold_list
        self._listed: set[str] = set()  # the labels in the instruction, normalised

    def view(self, row: SourceRow) -> Problem:
        # A conversation's `label` or `category` describes it, and its last turn is the answer.
        labels = () if row.find(*CHAT)[0] else _LABEL_COLUMNS
        problem, cell = row.with_gold(*_ANSWER_COLUMNS, *labels)
        golds = _listed_golds(cell) if not problem.continuation else None
        if golds is None:
            golds = [problem.gold] if problem.gold else []
        if len(golds) > 1 and not self._gold_list:
            raise InputError(
                f"{row.origin} has a list of gold answers, {golds!r:.100}. Give --gold-list any if "
                "each of them is right, or --gold-list all if a reply has to name them all."
            )
        wants_all = self._gold_list == "all"
        if not golds and not wants_all:
            raise row.missing("gold text", "answer", "label", "category")
        gold = golds[0] if len(golds) == 1 else json.dumps(golds, ensure_ascii=False)
        reply = _joined(golds) or _NO_LABEL if wants_all else golds[0]
        return replace(problem, gold=gold, reply=reply, reference=tuple(golds))

    def instruction(self, problems: Iterable[Problem], trained: str | None) -> str:
        wants_all, problems = self._gold_list == "all", list(problems)
        lead = _ASK_FOR_LABELS if wants_all else _ASK_FOR_LABEL
        plain = _ASK_FOR_ANSWERS if wants_all else _ASK_FOR_ANSWER
        if trained == plain:
            return plain
        if trained and trained.startswith(lead):
            listed = set(map(normalised, _split(trained.removeprefix(lead))))
            golds = [gold for problem in problems for gold in problem.reference]
            if 2 * sum(normalised(gold) in listed for gold in golds) >= len(golds):
                self._listed = listed  # the same task, of which these rows may show only a part
                return trained
        if not (labels := _labels(problems)):
            return plain
        self._listed = set(map(normalised, labels))
        text = _joined(labels)
        return f"{lead}\n{text}" if "\n" in text else f"{lead} {text}"

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        if not any(problem.reference for problem in problems):
            raise InputError("No row has a gold label. Name their column with --response-column.")
        unlisted = {g for p in problems for g in p.reference if normalised(g) not in self._listed}
        if self._listed and unlisted:
            logger.warning(
                "The prompt does not list the gold labels %.200r, since the training rows had none "
                "of them. To name them too, use --system-prompt.",
                sorted(unlisted),
            )
        return {
            at: f"no reply can match the gold answers {problem.gold!r:.100}"
            for at, problem in enumerate(problems)
            if not self._matches(problem.reply or "", problem.reference)
        }

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        # What is left of a reply that was cut off may be another label: `card` of `card_lost`.
        replies = [None if each.truncated else reply_of(each, group) for each in group.completions]
        golds = group.problem.reference
        return [Verdict(float(bool(reply and self._matches(reply, golds)))) for reply in replies]

    def _matches(self, reply: str, golds: Sequence[str]) -> bool:
        wanted = set(map(normalised, golds))
        if self._gold_list != "all":
            return normalised(reply) in wanted
        if not wanted:
            return normalised(reply) in (_NO_LABEL, "[]")
        bare = reply.strip().removeprefix("[").removesuffix("]")
        readings = (reply.split("\n"), re.split(r"[,;\n]", reply), bare.split(","))
        return any(set(map(normalised, parts)) - {""} == wanted for parts in readings)


def normalised(text: str) -> str:
    """The text without its case, its extra white space, its quotes and one final full stop."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    text = text.translate(str.maketrans("‘’“”", "''\"\""))
    bare = text.strip(_QUOTES + " ")
    return (bare[:-1] if bare.endswith((".", "。")) else bare).strip(_QUOTES + " ") or text


def _listed_golds(cell: Any) -> list[str] | None:
    """The distinct golds of a cell that holds a list of them, and None for any other cell."""
    value = unpacked(cell)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in SQuAD
        value = value["text"]
    if isinstance(cell, dict) and value is cell:
        raise BadRow("the gold answer is an object, which needs --reward json")
    if not isinstance(value, list | tuple):
        return None
    if None in (texts := [cell_text(item) for item in value]):
        raise BadRow(f"the gold answers {value!r:.60} are not all text, so use --reward json")
    return list({normalised(text): text for text in texts if text}.values())


def _labels(problems: Sequence[Problem]) -> list[str]:
    """The golds in alphabetical order if they are classes. A list of other answers would leak."""
    golds = [gold for problem in problems for gold in problem.reference]
    labels = {normalised(gold): " ".join(gold.split()) for gold in sorted(golds, reverse=True)}
    if not 1 < len(labels) <= _MOST_LABELS or max(map(len, labels)) > _LONGEST_LABEL:
        return []
    columns = {plain_name(column) for problem in problems[:100] for column in problem.columns}
    is_named = columns.isdisjoint(map(plain_name, (*_ANSWER_COLUMNS, *CHAT)))
    is_named &= not columns.isdisjoint(map(plain_name, _LABEL_COLUMNS))
    is_few = len(labels) <= 10
    are_words = all(re.search(r"[^\W\d]", label) for label in labels)
    recur = len(golds) >= (2 if is_few else 4) * len(labels) and (is_few or are_words)
    return [labels[key] for key in sorted(labels)] if is_named or recur else []


def _joined(labels: Sequence[str]) -> str:
    return ("\n" if re.search("[,;]", "".join(labels)) else ", ").join(labels)


def _split(text: str) -> list[str]:
    return text.strip().split("\n" if "\n" in text else ", ")
