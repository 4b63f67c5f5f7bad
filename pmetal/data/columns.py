"""Finds which of a row's columns hold the prompt, the gold answer and the other parts."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from pmetal.data.rows import BadRow, ColumnFlags, Row, checked

# In each list, the first column that a row fills is used.
CHAT = ("messages", "conversations", "conversation")
_CLASSIFIED = ("text", "sentence")  # a prompt only beside a gold answer, as in `text,label`
PROMPT = ("prompt", "problem", "question", *CHAT, "instruction", "query", "input", *_CLASSIFIED)
GOLD = (
    *("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "gold"),
    *("solution", "output", "response", "target", "answer_key", "correct_answer", "label"),
)
REPLY = ("solution", "output", "response")
THINKING = ("thinking", "reasoning", "rationale")
OPTIONS = ("options", "choices")
IMAGES = ("images", "image")
TOOLS = ("tools", "functions", "function")
# All of these that a row fills go before its question, in this order.
CONTEXT = ("context", "passage", "paragraph", "article", "document", "story", "body")

Address = tuple[str, ...]  # a column as the row spells it, then any keys inside it


@dataclass(frozen=True, slots=True)
class Columns:
    """For each part of a problem, the columns that may hold it, best first."""

    prompt: tuple[Address, ...]
    gold: tuple[Address, ...]
    reply: tuple[Address, ...]
    thinking: tuple[Address, ...]
    options: tuple[Address, ...]
    option_columns: tuple[str, ...]  # one option in each, such as A, B, C and D
    images: tuple[Address, ...]
    system: tuple[Address, ...]
    tools: tuple[Address, ...]
    input: tuple[Address, ...]  # Alpaca's input, which follows the instruction
    context: tuple[Address, ...]  # the text that a question is about
    completion: tuple[Address, ...]  # imitated, but never the gold: `pmetal score` grades it


def plain_name(column: Any) -> str:
    """A name without case or separators: `Final Answer` and `final_answer` are `finalanswer`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(column)).casefold()


@lru_cache(maxsize=256)
def find_columns(columns: tuple[str, ...], flags: ColumnFlags) -> Columns:
    def find(*names: str) -> tuple[Address, ...]:
        return tuple(address for name in names if (address := find_address(name, columns)))

    gold = find(flags.gold) if flags.gold else find(*GOLD)
    if not flags.gold and find(*CHAT):  # a conversation's `label` describes it, as a topic does
        gold = tuple(address for address in gold if plain_name(address[0]) != "label")
    # With no gold column, a conversation is preferred, since its last turn gives an answer.
    prompts = PROMPT if gold else (*CHAT, *(n for n in PROMPT if n not in CHAT + _CLASSIFIED))
    prompt = find(flags.prompt) if flags.prompt else find(*prompts)
    # A column that the user named as the prompt is not also the gold, and the other way round.
    if flags.prompt and not flags.gold:
        gold = tuple(address for address in gold if address not in prompt)
    elif flags.gold and not flags.prompt:
        prompt = tuple(address for address in prompt if address not in gold)
    if not prompt:
        wanted = f"column {flags.prompt!r}" if flags.prompt else "prompt column is recognised"
        raise BadRow(f"no {wanted} among {list(columns)!r:.300}; name one with --prompt-column")
    if flags.gold and not gold:
        raise BadRow(f"no column {flags.gold!r} among {list(columns)!r:.300} for --response-column")
    is_alpaca = plain_name(prompt[0][0]) == "instruction"
    extra = tuple(a for a in find("input", "context") if is_alpaca and a not in gold)
    # --prompt-column names the whole question, which is the way to keep a passage from the model.
    context = () if flags.prompt else find(*CONTEXT)
    return Columns(
        prompt=prompt,
        gold=gold,
        reply=() if flags.gold else tuple(a for a in find(*REPLY) if a in gold),
        thinking=find(*THINKING),
        options=find(*OPTIONS),
        option_columns=_option_columns(columns),
        images=find(*IMAGES),
        system=find("system", "system_prompt"),
        tools=tuple(address for address in find(*TOOLS) if address not in gold + prompt),
        input=extra,
        context=tuple(address for address in context if address not in gold + extra),
        completion=find("completion"),
    )


def _option_columns(columns: tuple[str, ...]) -> tuple[str, ...]:
    """Columns named A, B, C and so on, or option_a or choice_a and so on, in that order."""
    by_name = {plain_name(column): column for column in columns}
    for prefix in ("option", "choice", ""):
        names = takewhile(by_name.__contains__, (prefix + letter for letter in "abcdefghij"))
        if len(found := tuple(by_name[name] for name in names)) > 1:
            return found
    return ()


def find_address(name: str, columns: tuple[str, ...]) -> Address | None:
    if name in columns:
        return (name,)
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise BadRow(f"the columns {alike!r} could each be {name!r}; rename all but one")
    if alike:
        return (alike[0],)
    outer, dot, inner = name.rpartition(".")
    return (*address, inner) if dot and (address := find_address(outer, columns)) else None


def first_filled(row: Row, addresses: tuple[Address, ...]) -> tuple[str, Any]:
    """The name and value of the first of these cells that is not empty, or ("", None)."""
    for address in addresses:
        value = row[address[0]]
        for key in address[1:]:
            value = _inside(unpacked(value), key)
        if not is_empty(value):
            return ".".join(address), value
    return "", None


def _inside(value: Any, key: str) -> Any:
    if not isinstance(value, dict):
        return None
    address = find_address(key, tuple(value))
    return value[address[0]] if address else None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value  # pandas writes NaN for a missing cell
    return value is None or (isinstance(value, list | tuple) and not value)


def unpacked(value: Any) -> Any:
    """Parses a list or an object that a table stores as text, in JSON or as pandas writes it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
                parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(fault := checked({"": parsed}), BadRow):
            raise fault
        return parsed
    return value
