"""`accuracy`: 1 when a completion's final answer equals the gold one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from pmetal.records import Completion, Group, Problem
from pmetal.rewards.math.comparison import compare, is_verbal, repeats_question
from pmetal.rewards.math.extraction import (
    last_expression,
    marked_answer,
    stated_answer,
    without_question,
)
from pmetal.rewards.math.notation import LONGEST
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.thinking import split_thinking
from pmetal.rewards.worker import CallError, Worker

_SECONDS = 10.0  # sympy needs well under one for any honest answer
# A gold answer with a digit, paired braces and no mark inside comes out of a box unchanged.
_FLAT = r"(?:[^{}\\\n#<]|\\(?!f?box).)"
_SAFE = re.compile(rf"(?=.*\d)(?>(?:{_FLAT}|\{{(?>(?:{_FLAT}|\{{(?>{_FLAT}*)\}})*)\}})*)")


class Accuracy(Reward):
    def __init__(self, timeout: float = _SECONDS) -> None:
        self._timeout = min(timeout, _SECONDS)
        self._sympy = Worker("pmetal.rewards.math.symbolic:load")

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        golds = {problem.gold for problem in problems}
        faults = {gold: fault for gold in golds if gold is not None and (fault := _fault(gold))}
        return {at: faults[p.gold] for at, p in enumerate(problems) if p.gold in faults}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        if group.problem.gold is None:
            return [Verdict()] * len(group.completions)
        gold, question = group.problem.gold, _question(group.problem)
        verbal = is_verbal(gold)
        answers = [
            _answer(completion, group.prompt.opens_thinking, question, verbal)
            for completion in group.completions
        ]
        verdicts = {a: await self._grade(gold, a, question) for a in dict.fromkeys(answers)}
        return [verdicts[answer] for answer in answers]

    async def vote(self, extracted: Sequence[str | None]) -> int | None:
        classes: Counter[str] = Counter()
        for answer, count in Counter(filter(None, extracted)).items():
            classes[await self._class_of(answer, list(classes))] += count
        return extracted.index(classes.most_common(1)[0][0]) if classes else None

    def close(self) -> None:
        self._sympy.close()

    async def _grade(self, gold: str, answer: str | None, question: str) -> Verdict:
        if answer is None:
            return Verdict(0.0)
        try:
            right = await self._equal(gold, answer) and not repeats_question(gold, answer, question)
        except CallError as error:
            return Verdict(failure=f"grading {answer!r:.80} {error}", extracted=answer)
        return Verdict(float(right), extracted=answer)

    async def _equal(self, gold: str, answer: str) -> bool:
        found = compare(gold, answer)
        return found if isinstance(found, bool) else await self._sympy.call(found, self._timeout)

    async def _class_of(self, answer: str, classes: Sequence[str]) -> str:
        for member in classes:
            try:
                # Both ways round, since grading is more lenient with the answer than with the gold.
                if await self._equal(member, answer) and await self._equal(answer, member):
                    return member
            except CallError:
                continue
        return answer


def _answer(completion: Completion, opened: bool, question: str, verbal: bool) -> str | None:
    reply = split_thinking(completion.text, opened).reply
    if reply is None:
        return None
    if marked_answer(question):  # an example in the question, which a reply may only be quoting
        reply = reply.replace(question.strip(), "")
    marked = marked_answer(reply, completion.truncated)
    if marked is not None or completion.truncated:
        return marked
    reply = without_question(reply, question)
    return stated_answer(reply) if verbal else last_expression(reply)


def _question(problem: Problem) -> str:
    if isinstance(problem.prompt, str):
        return problem.prompt
    asked = [message.get("content") for message in problem.prompt if message.get("role") == "user"]
    content = (asked[-1] if asked else None) or ""
    return content if isinstance(content, str) else "\n".join(p.get("text") or "" for p in content)


def _fault(gold: str) -> str | None:
    """Why the gold answer, given as the answer, would not grade as right."""
    if len(gold) <= LONGEST and _SAFE.fullmatch(gold):
        return None
    if len(gold) > LONGEST:
        return f"the gold answer has {len(gold)} characters, and no marked final answer"
    if compare(gold, marked_answer(rf"\boxed{{{gold}}}") or "") is not True:
        return f"the gold answer {gold!r:.80} does not grade as right when given as the answer"
    return None
