"""Extracts the final answer from a reply, in time linear in the text."""

import re

from pmetal.data.marks import CALCULATOR, SENTENCE_END, TextSpan, distinct_texts, final_marks
from pmetal.rewards.math.context import alternatives, is_denied
from pmetal.rewards.math.expressions import expressions

_WORD = re.compile(r"\w+|[-+*/×÷=^]")
_LISTING = re.compile(
    r",? (?:[a-z]+ )?\(?(?:and/)?or,? (?:[a-z]+,? ){0,2}(?:[a-z] ?= ?)?|,? and | to | through "
    r"|[,;] ?| |\?\s(?:is it )?",
    re.I,
)
_LIST_ITEMS = re.compile(r"(?:^|\n)(?:[-*] )?[\d.]+\n(?:[-*] )?$")
_CLAUSE = re.compile(r"(?:,|,? and) \S+ [a-z]{2}")
_VERDICT = re.compile(r"\W{0,3}\b(?:(?i:yes|no|true|false)\b(?! [a-z])|[A-Z][.)])")
_STATED = re.compile(r"\b(?:answer|option|choice) is:?\s*", re.I)
_LETTER_BEFORE = re.compile(r"(\([A-Z]\)|\b[A-Z]\))[ $*]*$")


def final_answers(
    reply: str, question: str = "", *, verbal: bool = False, truncated: bool = False
) -> list[str]:
    """Returns every value that the reply gives as its final answer.

    There are several if the reply lists values or hedges, and none if it denies its answer. A
    marked answer is preferred. Without one, the answer is the last expression or, with `verbal`,
    the concluding words.
    """
    reply = CALCULATOR.sub(lambda note: "" if "=" in note[0] else note[0], reply)
    if final_marks(question):  # the question shows an example, which the reply may only be quoting
        reply = reply.replace(question.strip(), "")
    spans = final_marks(reply, truncated)
    if not spans and not truncated:
        reply = _without_question(reply, question)
        spans = _conclusion(reply) if verbal else _last_expressions(reply)
    if not spans or any(is_denied(reply, span, question) for span in (spans[0], spans[-1])):
        return []
    others = alternatives(reply, spans[0], spans[-1], verbal)
    start = spans[0].start
    if verbal and (letter := _LETTER_BEFORE.search(reply, max(0, start - 10), start)):
        others.append(TextSpan(*letter.span(1), letter[1]))
    return distinct_texts([*spans, *others])


def _last_expressions(reply: str) -> list[TextSpan]:
    """Returns the last expression, with those before it if it ends a list of candidates."""
    spans = expressions(reply)
    first = len(spans) - 1
    while first > 0 and _are_listed(reply, spans[first - 1], spans[first]):
        first -= 1
    run = spans[first:]
    is_clause = len(run) == 2 and _CLAUSE.match(reply, run[0].end)  # "by day 3, 18 are left"
    return run[1:] if is_clause else run


def _are_listed(reply: str, earlier: TextSpan, later: TextSpan) -> bool:
    """Whether only a connective separates the two, or they are numbers on consecutive lines."""
    if _LISTING.fullmatch(reply, earlier.end, later.start):
        return True
    return bool(_LIST_ITEMS.search(reply, max(0, earlier.start - 3), later.start))


def _conclusion(reply: str) -> list[TextSpan]:
    """Returns the sentence after "the answer is", or an opening verdict, or the last sentence."""
    *before, rest = _STATED.split(reply.rstrip())
    sentences = SENTENCE_END.split(rest.lstrip())
    opens = bool(before) or (_VERDICT.match(sentences[0]) and not _VERDICT.search(sentences[-1]))
    text = sentences[0] if opens else sentences[-1]
    start = len(reply.rstrip()) - len(rest.lstrip() if opens else text)
    return [TextSpan(start, start + len(text.rstrip(".")), text)] if text else []


def _without_question(reply: str, question: str) -> str:
    """Removes the sentences that only repeat the question."""
    asked = {_words(sentence) for sentence in SENTENCE_END.split(question)}
    whole = _words(question)

    def repeats(sentence: str) -> bool:
        words = _words(sentence)
        length = words.count(" ") - 1
        return (length > 1 and words in asked) or (length > 3 and words in whole)

    return "\n".join(s for s in SENTENCE_END.split(reply) if not repeats(s))


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.lower()))} "
