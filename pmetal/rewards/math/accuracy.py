"""The `accuracy` reward: 1 if a completion's final answer equals the gold answer, and else 0."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from pmetal.data.gold import final_answer
from pmetal.data.marks import SENTENCE_END, final_marks
from pmetal.data.rows import BadRow
from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem
from pmetal.rewards.math.comparison import (
    Comparison,
    choice_letter,
    compare,
    is_verbal,
    repeats_question,
)
from pmetal.rewards.math.extraction import final_answers
from pmetal.rewards.math.notation import LONGEST
from pmetal.rewards.math.options import adjacent_option, compare_choice, listed_options
from pmetal.rewards.math.text import embedded_answer, is_text, parsed_json
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.thinking import split_thinking
from pmetal.rewards.worker import CallError, Worker

logger = logging.getLogger(__name__)

_SECONDS = 10.0  # SymPy needs well under a second for any honest answer
_LONG_TEXT = 100  # characters; a model is unlikely to reproduce a longer text exactly
_CALCULATION = re.compile(r"\d ?[-+*/×=] ?\$?\d|= ?\$?-?\d|\\frac|\$[^$\n]{0,80}[=^\\]")
_EMPTY_MATHS = re.compile(r"\$\s*\$|\$\$\s*\$\$|\\\(\s*\\\)|\\\[\s*\\\]")
_ASKS_INTERVAL = re.compile(r"interval|range|domain|inequalit|[<>≤≥]|\\[lg]eq?\b|\\[lg]t\b", re.I)
_ASKS_SET = re.compile(r"\b(?:solve|roots|solutions|zeros|find (?:all|every)|any order)\b", re.I)


class Accuracy(Reward):
    """Grades final answers. An answer that makes SymPy time out or crash is wrong."""

    def __init__(self, timeout: float = _SECONDS) -> None:
        self._timeout = min(timeout, _SECONDS)
        self._sympy = Worker("pmetal.rewards.math.symbolic:load")

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        golds = {problem.gold for problem in problems if problem.gold is not None}
        faults = {gold: fault for gold in golds if (fault := _fault(gold))}
        texts = {gold for gold in golds - faults.keys() if _is_long_text(gold)}
        if count := sum(problem.gold in texts for problem in problems):
            logger.warning(
                "The gold answer is a long text in %d of %d rows, and the accuracy reward accepts "
                "only a copy of it. To credit other wordings, pass --reward or --reward-model.",
                count,
                len(problems),
            )
        return {at: faults[p.gold] for at, p in enumerate(problems) if p.gold in faults}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        if group.problem.gold is None:
            return [Verdict()] * len(group.completions)
        gold, question = group.problem.gold, _question(group.problem)
        options = listed_options(question) if choice_letter(gold) else {}
        options = options if choice_letter(gold) in options else {}
        answers = [_answers(each, group, gold, question, options) for each in group.completions]
        verdicts = {
            a: await self._grade(gold, a, question, options) for a in dict.fromkeys(answers)
        }
        return [verdicts[answer] for answer in answers]

    async def vote(self, extracted: Sequence[str | None]) -> int | None:
        """Returns the index of the majority answer, counting equal answers together."""
        classes: Counter[str] = Counter()
        for answer, count in Counter(filter(None, extracted)).items():
            classes[await self._class_of(answer, list(classes))] += count
        return extracted.index(classes.most_common(1)[0][0]) if classes else None

    def close(self) -> None:
        self._sympy.close()

    async def _grade(
        self, gold: str, answers: tuple[str, ...], question: str, options: Mapping[str, str]
    ) -> Verdict:
        """Several answers are right if together they are the gold's list, or each is the gold."""
        if not answers:
            return Verdict(0.0)
        listed = ", ".join(answers)
        try:
            if len(answers) > 1 and len(listed) <= LONGEST:
                each = await self._are_right(gold, answers, question, options)
                is_list = not each and not options and re.search(r"[,;±]|\\pm|\b(?:or|and)\b", gold)
                right = each or (is_list and await self._are_right(gold, [listed], question, {}))
            else:
                right = await self._are_right(gold, [listed], question, options)
        except CallError:
            right = False
        except InputError as error:  # SymPy did not start, which is not the answer's fault
            return Verdict(failure=str(error), extracted=listed)
        return Verdict(float(bool(right)), extracted=listed)

    async def _are_right(
        self, gold: str, answers: Sequence[str], question: str, options: Mapping[str, str]
    ) -> bool:
        for answer in answers:
            if options and answer != gold:
                found = [compare_choice(choice_letter(gold) or gold, answer, options)]
            else:
                found = [compare(form, answer, question) for form in _forms(gold, question)]
            if True not in found and not any([await self._decide(each) for each in found]):
                return False
            if not options and len(answer) <= LONGEST and repeats_question(gold, answer, question):
                return False
        return True

    async def _decide(self, comparison: Comparison) -> bool:
        if isinstance(comparison, bool):
            return comparison
        await self._sympy.start("math-verify")
        return bool(await self._sympy.call(comparison, self._timeout))

    async def _class_of(self, answer: str, classes: Sequence[str]) -> str:
        for member in classes:
            try:
                # Compare both ways, since grading is more lenient with the answer than the gold.
                forward, backward = compare(member, answer), compare(answer, member)
                if await self._decide(forward) and await self._decide(backward):
                    return member
            except (CallError, InputError):
                continue
        return answer


def _answers(
    completion: Completion, group: Group, gold: str, question: str, options: Mapping[str, str]
) -> tuple[str, ...]:
    """Returns the values that the completion gives as its final answer."""
    reply = split_thinking(completion.text, group.prompt.opens_thinking).reply
    if not completion.truncated:
        text = completion.text if reply is None and not group.prompt.opens_thinking else reply
        if text is not None and _is_copy(text.strip(), gold, group.problem.reply):
            return (gold,)
    if reply is None:
        return ()
    if not completion.truncated and is_text(gold) and not final_marks(reply):
        if (embedded := embedded_answer(reply, gold)) is not None:
            return (embedded,)
        if SENTENCE_END.search(gold):  # the reply's last sentence cannot hold this gold answer
            return (reply.strip(),) if reply.strip() else ()
    verbal, truncated = is_verbal(gold), completion.truncated
    answers = final_answers(reply, question, verbal=verbal, truncated=truncated)
    return (*answers, *(adjacent_option(reply, options) if answers and options else ()))


def _is_copy(text: str, gold: str, solution: str | None) -> bool:
    """Whether the text copies the gold answer, or the worked solution that it was taken from."""
    if text == gold.strip() or _is_marked_copy(text, gold.strip()):
        return True
    try:
        return text == solution and final_answer(text) == gold
    except BadRow:
        return False


def _is_marked_copy(text: str, gold: str) -> bool:
    """Covers gold answers that no mark can hold, such as several lines after `Answer:`."""
    before, found, after = text.partition(gold) if gold else ("", "", "")
    marks = (r"\boxed{}", r"$\boxed{}$", "<answer></answer>", "####", "Answer:", "A:")
    return bool(found) and before.strip() + after.strip() in marks and before.strip() != ""


def _forms(gold: str, question: str) -> list[str]:
    """Returns the gold answer and, if it is a JSON list, its items as a reply would list them."""
    if not isinstance(parsed_json(gold), list) or _ASKS_INTERVAL.search(question):
        return [gold]
    items = json.loads(gold, parse_int=str, parse_float=str)
    if not items or not all(isinstance(item, str) for item in items):
        return [gold]
    listed = ", ".join(items)
    is_plain = len(items) == 1 or is_text(listed) or _ASKS_SET.search(question)
    return [gold, listed if is_plain else f"({listed})"]  # a tuple's order matters


def _question(problem: Problem) -> str:
    if isinstance(problem.prompt, str):
        return problem.prompt
    asked = [message.get("content") for message in problem.prompt if message.get("role") == "user"]
    content = (asked[-1] if asked else None) or ""
    return content if isinstance(content, str) else "\n".join(p.get("text") or "" for p in content)


def _fault(gold: str) -> str | None:
    """Returns the reason why no correct reply could match this gold answer, if there is one."""
    if len(gold) > LONGEST and _is_worked_solution(gold):
        return (
            f"the gold answer is a worked solution of {len(gold)} characters with no marked final "
            "answer, such as \\boxed{72} or a last line '#### 72'"
        )
    if _EMPTY_MATHS.fullmatch(gold):
        return f"the gold answer {gold!r} is an empty formula"
    braces = re.sub(r"\\.", "", gold)
    if re.search(r"\\[a-z]+\{", gold) and braces.count("{") != braces.count("}"):
        return None if is_text(gold) else f"the gold answer {gold!r:.80} has an unpaired brace"
    return None


def _is_worked_solution(gold: str) -> bool:
    """Whether it is prose with calculations in it, as opposed to code or data."""
    sentences = [s for s in SENTENCE_END.split(gold) if s.endswith(".") and s.count(" ") > 2]
    is_prose = 3 * sum(map(len, sentences)) > len(gold)
    return is_prose and bool(_CALCULATION.search(gold)) and parsed_json(gold) is None


def _is_long_text(gold: str) -> bool:
    return len(gold) > _LONG_TEXT and is_text(gold) and parsed_json(gold) is None
