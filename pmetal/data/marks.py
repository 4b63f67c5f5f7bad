r"""Finds marked answers: `\boxed{}`, `<answer>` tags, `####` and lines that start `Answer:`.

The dataset reader and the grader share this code, so that they read a worked solution in the same
way. Every pattern takes time linear in the text.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Words that offer a further candidate. A plain "or" is left out, since it often only restates.
DOUBT = (
    r"\b(?:maybe|perhaps|possibly|alternatively|otherwise|unless|(?:or|then) (?:else|again)|if not"
    r"|(?:could|might|may|can also)(?: also| equally| just as well| well)? be"
    r"|(?:another|second) (?:possible )?(?:answer|possibility|option|candidate|guess))\b"
    r"|(?<=[.?!\n])\s?or\b"
)
CALCULATOR = re.compile(r"<<[^<>\n]*>>")  # GSM8K's notes, as in 2 + 3 = <<2+3=5>>5
SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n")
CONTEXT = 200  # how many characters beside an answer are searched for words that qualify it

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)
_BRACE = re.compile(r"(\\(?:boxed|fbox)\s{0,8}\{)|\\.|[{}]", re.S)
_BARE_BOX = re.compile(r"\\(?:boxed|fbox) +([^\s{$][^\s$]*)")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_LABEL = re.compile(
    r"^[ \t>*_#]{0,12}(?:(?i:(?:final )?answer)[*_]{0,2} ?(?::|$)|A[*_]{0,2}:)[*_]{0,2}\s{0,8}"
    r"((?s:\\\[.{0,500}?\\\]|\$\$.{0,500}?\$\$)[^\n]*|[^\n]*)",
    re.M,
)
_HEADING = re.compile(r"[*_]*(?:\d+[.)] +)?[*_]*[A-Za-z]{2}")
_FIRST_SENTENCE = re.compile(r"(?<=[\d)}$*%])\. (?=[A-Z])(?!Or\b|Maybe|Perhaps)")

_LAYOUT = re.compile(r"\\[a-z]+|_\{?\w+|\n *\d+[.)] |\band\b")  # LaTeX, subscripts and numbering
_CONTENT = re.compile(r"[^\W_]{2}|\d")
_ALTERNATIVE = re.compile(
    rf"{DOUBT}|\b(?:other (?:is|root|solution|answer|possibility)|(?:but|however,?) if)\b", re.I
)
_CORRECTION = re.compile(r"\b(?:wait|wrong|mistake|incorrect|error|correction|actually)\b", re.I)
_CONSEQUENCE = re.compile(r"\b(?:so|therefore|thus|hence|then|giv(?:es|ing)|total)\b", re.I)


class TextSpan(NamedTuple):
    """An answer's text, and where it stands in the reply. The range includes its mark."""

    start: int
    end: int
    text: str
    is_line: bool = False  # it is marked by a label at the start of its line


def final_marks(reply: str, truncated: bool = False) -> list[TextSpan]:
    """Returns the last mark, with the earlier marks that belong to the same answer.

    Marks that stand side by side are one answer that lists them all. A later mark that corrects an
    earlier one replaces it.
    """
    # The last line of a truncated reply may have lost digits.
    lines = [line for line in _lines(reply) if not (truncated and line.end == len(reply))]
    return _final_run(reply, [*_tags(reply), *_boxes(reply), *lines])


def final_boxes(reply: str) -> list[TextSpan]:
    """Like `final_marks`, but reads only boxes."""
    return _final_run(reply, list(_boxes(reply)))


def distinct_texts(spans: Sequence[TextSpan]) -> list[str]:
    """Returns the spans' texts in order, without those that differ only in spacing."""
    return list({"".join(span.text.split()): span.text.strip() for span in spans}.values())


def _final_run(reply: str, found: list[TextSpan]) -> list[TextSpan]:
    marks: list[TextSpan] = []
    for mark in sorted(found, key=lambda span: (span.start, -span.end)):
        if not mark.text.strip():
            continue
        if marks and mark.start < marks[-1].end:  # the inner of two nested marks is more exact
            marks.pop()
        marks.append(mark)
    first = len(marks) - 1
    while first > 0 and _belong_together(reply, marks[first - 1], marks[first]):
        first -= 1
    return marks[first:]


def _belong_together(reply: str, earlier: TextSpan, later: TextSpan) -> bool:
    """Whether two marks list values, rather than the later one correcting or using the earlier."""
    gap = reply[earlier.end : later.start]
    *corrected, since = _CORRECTION.split(gap[-CONTEXT:])
    if _ALTERNATIVE.search(since):
        return True
    if corrected:
        return bool(re.search(r"(?i)\bor\b[^.\n]*$", gap[-CONTEXT:]))
    if earlier.is_line:
        return gap.strip().lower() == "and"
    if not _CONTENT.search(_LAYOUT.sub("", gap)):
        return True
    if not SENTENCE_END.search(gap):
        return " or " in gap or not _CONSEQUENCE.search(gap)
    opening = _opening_words(reply, later)  # "The answer is ... The answer is ..."
    return bool(_CONTENT.search(opening)) and opening == _opening_words(reply, earlier)


def _opening_words(reply: str, mark: TextSpan) -> str:
    return SENTENCE_END.split(reply[max(0, mark.start - CONTEXT) : mark.start])[-1]


def _tags(reply: str) -> Iterator[TextSpan]:
    return (TextSpan(*found.span(), found[1]) for found in _TAGGED.finditer(reply))


def _boxes(reply: str) -> Iterator[TextSpan]:
    opened: list[re.Match[str]] = []
    latest = -1  # where the box that closed last begins
    for token in _BRACE.finditer(reply):
        if token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (start := opened.pop())[1] and start.start() > latest:
            latest = start.start()  # so a box around another box is skipped
            yield TextSpan(latest, token.end(), reply[start.end() : token.start()])
    yield from (TextSpan(*found.span(), found[1]) for found in _BARE_BOX.finditer(reply))


def _lines(reply: str) -> Iterator[TextSpan]:
    for found in _LABEL.finditer(reply):
        text = _FIRST_SENTENCE.split(found[1])[0]
        yield TextSpan(found.start(), found.start(1) + len(text), text, is_line=True)
    end = len(reply.rstrip())
    for found in _HASHES.finditer(reply):
        is_heading = found.end() < end and _HEADING.match(found[1])  # in Markdown, text follows it
        if not is_heading and not _LABEL.match(found[0]):
            yield TextSpan(*found.span(), found[1], is_line=True)
