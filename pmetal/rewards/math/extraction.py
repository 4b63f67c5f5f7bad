"""Finds the answer in a reply. Every pattern here takes time in proportion to the text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pmetal.rewards.math.notation import squeeze, tidy

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)
_BRACE = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]", re.S)
_BARE_BOX = re.compile(r"\\boxed +([^\s{$][^\s$]*)")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_LABEL = re.compile(
    r"^[ \t>*_#]{0,12}(?:(?i:(?:final )?answer)[*_]{0,2} ?(?::|$)|A[*_]{0,2}:)[*_]{0,2}\s{0,8}"
    r"((?s:\\\[.{0,500}?\\\]|\$\$.{0,500}?\$\$)[^\n]*|[^\n]*)",
    re.M,
)
_HEADING = re.compile(r"[*_]*(?:\d+[.)] +)?[*_]*[A-Za-z]{2}")
_FIRST_SENTENCE = re.compile(r"(?<=[\d)}$*%])\. (?=[A-Z])(?!Or\b|Maybe|Perhaps)")
_GLUE = r"[ ,;$/*}]|\\[()\[\]]|\\q?quad|\\text\{|[a-z] ?="
_JOINER = re.compile(
    rf"(?>(?:{_GLUE})*)(?:[.\s]*+(?:or|and|maybe|perhaps)(?>(?:\s|{_GLUE})*))*", re.I
)

_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
_WORD = re.compile(r"\w+|[-+*/×÷=^]")
_DISPLAY = r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
_INLINE = r"(?<!\\)\$(?![\d,.]+ [A-Za-z]{2})(?:[^$\n\\]|\\.){1,300}(?<! )\$(?!\d)"  # not two prices
_NUMBER = r"(?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|\.\d+"
_ARGUMENT = r"\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}\}"
_ATOM = (
    rf"(?:\d+ )?\d+/\d+(?![\d.,]\d)|\\?[$€£]?(?:{_NUMBER})|\\[a-z]+(?:{_ARGUMENT}){{1,2}}|\\pi\b"
    rf"|[π√]|sqrt\([^()]{{1,40}}\)|[(\[](?=[^()\[\]]{{0,80}}\d)[-+*/^.,\d a-z\\]{{1,80}}[)\]]"
    rf"|(?<![A-Za-z'’])[a-z](?![A-Za-z'’])"
)
_OPERATOR = r" ?(?:[-+*/×÷^:−](?<!:)|\\times|\\cdot) ?|:(?=\d)"
_EXPRESSION = (
    rf"(?:(?<![\w)])[-−])?(?<![\d.])(?:{_ATOM})"
    rf"(?>(?:(?:{_OPERATOR})?(?:{_ATOM}|{_ARGUMENT})){{0,40}})"
    r"(?: ?\\?%| percent| thousand| [mb]illion)?"
)
_MATHS = re.compile(rf"(?P<set_off>{_DISPLAY}|{_INLINE})|{_EXPRESSION}", re.S)
_ASIDE = re.compile(r"[(\[].*[a-z]{2}.*[)\]]")
_LISTING = re.compile(r",? (?:[a-z]+ )?or (?:maybe |perhaps |[a-z] ?= ?)?|,? and |[,;] ?| ", re.I)
_CLAUSE = re.compile(r"(?:,|,? and) \S+ [a-z]{2}")
_VERDICT = re.compile(r"\W{0,3}\b(?:(?i:yes|no|true|false)\b(?! [a-z])|[A-Z][.)])")
_STATED = re.compile(r"\b(?:answer|option|choice) is:?\s*", re.I)


class _TextSpan(NamedTuple):
    start: int
    end: int
    text: str


def marked_answer(reply: str, truncated: bool = False) -> str | None:
    """The last marked answer. Marks side by side on a line are one answer that lists them all."""
    enclosed = [*_tags(reply), *_boxes(reply)]
    # A truncated last line may have lost digits.
    lines = [line for line in _lines(reply) if not (truncated and line.end == len(reply))]
    marks: list[_TextSpan] = []
    for mark in sorted(enclosed + lines, key=lambda span: (span.start, -span.end)):
        if not mark.text.strip():
            continue
        if marks and mark.start < marks[-1].end:  # the inner of two marks is the more exact
            marks.pop()
        marks.append(mark)
    return _listed(_last_run(reply, marks, _JOINER))


def last_expression(reply: str) -> str | None:
    """The last number or expression, with those before it if it ends a list of candidates."""
    run = _last_run(reply, _expressions(reply), _LISTING)
    is_clause = len(run) == 2 and _CLAUSE.match(reply, run[0].end)  # "by day 3, 18 are left"
    return _listed(run[1:] if is_clause else run)


def expressions(text: str) -> list[str]:
    return [span.text for span in _expressions(text)]


def stated_answer(reply: str) -> str | None:
    """For an answer in words: what follows "the answer is", or else the concluding sentence."""
    *before, rest = _STATED.split(reply.strip())
    sentences = _SENTENCE_END.split(rest)
    if not before and _VERDICT.search(sentences[-1]):
        return sentences[-1]
    return (sentences[0] if before or _VERDICT.match(rest) else sentences[-1]) or None


def without_question(reply: str, question: str) -> str:
    """The reply less its sentences that only repeat the question."""
    asked = {_words(sentence) for sentence in _SENTENCE_END.split(question)}
    whole = _words(question)

    def repeats(sentence: str) -> bool:
        words = _words(sentence)
        length = words.count(" ") - 1
        return (length > 1 and words in asked) or (length > 3 and words in whole)

    return "\n".join(s for s in _SENTENCE_END.split(reply) if not repeats(s))


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.lower()))} "


def _last_run(reply: str, spans: list[_TextSpan], joiner: re.Pattern[str]) -> list[_TextSpan]:
    first = len(spans) - 1
    while first > 0 and joiner.fullmatch(reply, spans[first - 1].end, spans[first].start):
        first -= 1
    return spans[first:]


def _listed(spans: list[_TextSpan]) -> str | None:
    distinct = {squeeze(tidy(span.text)): span.text.strip() for span in spans}
    return ", ".join(distinct.values()) or None


def _expressions(text: str) -> list[_TextSpan]:
    return [
        _TextSpan(*found.span(), found[0])
        for found in _MATHS.finditer(text)
        if found["set_off"] or re.search(r"\d|\\pi|π", found[0])
        for found in _inside_aside(found)
    ]


def _inside_aside(found: re.Match[str]) -> Iterator[re.Match[str]]:
    """Brackets around words are no expression, but may hold one."""
    if found["set_off"] or "\\" in found[0] or not _ASIDE.fullmatch(found[0]):
        return iter([found])
    inner = _MATHS.finditer(found.string, found.start() + 1, found.end() - 1)
    return (match for match in inner if re.search(r"\d", match[0]))


def _tags(reply: str) -> Iterator[_TextSpan]:
    return (_TextSpan(*found.span(), found[1]) for found in _TAGGED.finditer(reply))


def _boxes(reply: str) -> Iterator[_TextSpan]:
    opened: list[re.Match[str]] = []
    for token in _BRACE.finditer(reply):
        if token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())[1]:
            yield _TextSpan(start.start(), token.end(), reply[start.end() : token.start()])
    yield from (_TextSpan(*found.span(), found[1]) for found in _BARE_BOX.finditer(reply))


def _lines(reply: str) -> Iterator[_TextSpan]:
    for found in _LABEL.finditer(reply):
        yield _TextSpan(*found.span(), _FIRST_SENTENCE.split(found[1])[0])
    end = len(reply.rstrip())
    for found in _HASHES.finditer(reply):
        is_heading = found.end() < end and _HEADING.match(found[1])  # Markdown's, with text below
        if not is_heading and not _LABEL.match(found[0]):
            yield _TextSpan(*found.span(), found[1])
