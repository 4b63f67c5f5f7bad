"""Cheap facts about a row's prompt, with which `Chat` avoids rendering every row to check it."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from pmetal.errors import InputError
from pmetal.records import Problem

# How the rendered prompts of the common model families begin.
_OPENINGS = (
    r"<\|im_start\|>(?:system|user)",
    r"<\|start_header_id\|>(?:system|user)",
    r"<start_of_turn>user",
    r"<\|(?:system|user)\|>",
    r"<\|turn>(?:system|user)",
    r"<\|start(?:_of_role)?\|>(?:system|user)",
    r"\[(?:INST|SYSTEM_PROMPT)\]",
)


def rendered_pattern(own_openings: Iterable[str], bos: str | None) -> re.Pattern[str]:
    """Matches the start of a text that this model's template, or a common one, has rendered."""
    openings = "|".join([*_OPENINGS, *(re.escape(own) for own in own_openings if own != bos)])
    any_bos = rf"{re.escape(bos or '<s>')}|<s>|<bos>|<\|startoftext\|>|<\|begin_of_text\|>"
    return re.compile(rf"\s*+(?:{any_bos})?\s*+(?:{openings})")


def shape(problem: Problem) -> Hashable:
    """A key that is equal for rows that a template treats alike: their roles and their parts."""
    roles = tuple([message["role"] for message in problem.messages])
    return roles, problem.gold is None, not problem.images, not problem.tools


def texts(problem: Problem) -> list[str]:
    """The contents of the row's messages that are plain text."""
    return [m["content"] for m in problem.messages if isinstance(m.get("content"), str)]


def is_short_text(problem: Problem, limit: int) -> bool:
    """Whether the prompt is only roles and text, with no message over `limit` characters."""
    return not (problem.images or problem.tools) and all(
        len(m) == 2 and isinstance(m.get("content"), str) and len(m["content"]) <= limit
        for m in problem.messages
    )


def most_bytes(problem: Problem) -> int:
    """The most bytes that the row's texts can have once a tokenizer has normalised them."""
    return sum(map(_most_bytes, texts(problem)))


def _most_bytes(text: str) -> int:
    if text.isascii():
        return len(text)
    forms = (text, unicodedata.normalize("NFKD", text))
    return max(len(form.encode(errors="surrogatepass")) for form in forms)


@contextmanager
def naming_row(problem: Problem) -> Iterator[None]:
    """Puts the row's origin before the message of any `InputError` that is raised inside."""
    try:
        yield
    except InputError as error:
        named = not problem.origin or problem.origin in str(error)
        raise InputError(str(error) if named else f"{problem.origin}: {error}") from None
