"""Which of a row's columns hold the prompt, the gold answer and the rest."""

import ast
import json
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pmetal.data.rows import BadRow, ColumnFlags, Row, checked

# In each list, the first that a row fills is taken.
CHAT = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "problem", "question", *CHAT, "instruction", "query", "input")
GOLD = (
    *("reward_model.ground_truth", "answer", "final_answer", "ground_truth", "gold"),
    *("solution", "output", "response", "target"),
)
REPLY = ("solution", "output", "response")
THINKING = ("thinking", "reasoning", "rationale")
OPTIONS = ("options", "choices")
IMAGES = ("images", "image")

Address = tuple[str, ...]  # a column as the row spells it, then any keys inside it


@dataclass(frozen=True, slots=True)
class Columns:
    prompt: tuple[Address, ...]
    gold: tuple[Address, ...]
    reply: tuple[Address, ...]
    thinking: tuple[Address, ...]
    options: tuple[Address, ...]
    images: tuple[Address, ...]
    system: tuple[Address, ...]
    input: tuple[Address, ...]  # Alpaca's, which follows the instruction
    completion: tuple[Address, ...]  # imitated, but never gold: `pmetal score` grades it


def plain_name(column: Any) -> str:
    """`Final Answer`, `final-answer` and `finalAnswer` are all `finalanswer`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(column)).casefold()


@lru_cache(maxsize=256)
def find_columns(columns: tuple[str, ...], flags: ColumnFlags) -> Columns:
    def find(*names: str) -> tuple[Address, ...]:
        return tuple(address for name in names if (address := _address(name, columns)))

    gold = find(flags.gold) if flags.gold else find(*GOLD)
    # With no column for the answer, a conversation's last turn is the only one there is.
    prompts = PROMPT if gold else (*CHAT, *(name for name in PROMPT if name not in CHAT))
    prompt = find(flags.prompt) if flags.prompt else find(*prompts)
    # Whichever of the two the user named is not also recognised as the other.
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
    return Columns(
        prompt=prompt,
        gold=gold,
        reply=() if flags.gold else tuple(a for a in find(*REPLY) if a in gold),
        thinking=find(*THINKING),
        options=find(*OPTIONS),
        images=find(*IMAGES),
        system=find("system", "system_prompt"),
        input=tuple(a for a in find("input", "context") if is_alpaca and a not in gold),
        completion=find("completion"),
    )


def _address(name: str, columns: tuple[str, ...]) -> Address | None:
    if name in columns:
        return (name,)
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise BadRow(f"the columns {alike!r} could each be {name!r}; rename all but one")
    if alike:
        return (alike[0],)
    outer, dot, inner = name.rpartition(".")
    return (*address, inner) if dot and (address := _address(outer, columns)) else None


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
    address = _address(key, tuple(value))
    return value[address[0]] if address else None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return value != value  # pandas writes NaN for a missing cell
    return value is None or (isinstance(value, list | tuple) and not value)


def unpacked(value: Any) -> Any:
    """A table stores a list or an object as text: JSON, or Python's spelling from pandas."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # about escapes, which LaTeX is full of
                parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(fault := checked({"": parsed}), BadRow):
            raise fault
        return parsed
    return value
