"""Turns a row of any recognised shape into a `Problem`."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from pmetal.data import conversation
from pmetal.data.cells import cell_text, cleaned
from pmetal.data.column_uses import ColumnUses
from pmetal.data.columns import (
    CHAT,
    PROMPT,
    Columns,
    find_columns,
    first_filled,
    is_empty,
    plain_name,
    unpacked,
)
from pmetal.data.conversation import Locate
from pmetal.data.gold import final_answer, split_working
from pmetal.data.options import GoldLetters, read_options, written_options
from pmetal.data.rows import BadRow, ColumnFlags, Row
from pmetal.data.tools import read_tools
from pmetal.records import ImageSource, Message, Problem

_STORED_MESSAGES = re.compile(r"""\s*(?:\[\s*){1,2}\{\s*["'](role|content|from|value)["']""")
_LETTER = re.compile(r"\(?[A-J]\)?")

_Prompt = str | list[Message]


@dataclass
class Recogniser:
    """Makes a problem of each row of one dataset, and records which columns it used."""

    flags: ColumnFlags
    needs_prompt: bool = True  # or else an environment supplies it
    uses: ColumnUses = field(default_factory=ColumnUses)
    _letters: GoldLetters = field(default_factory=GoldLetters)

    def problem(self, row: Row, origin: str, locate: Locate) -> Problem:
        try:
            return self._problem(row, origin, locate)
        except BadRow:
            if self.needs_prompt or self.flags.prompt or not (blank := _blank_prompt(row)):
                raise
        problem = self._problem({**row, "prompt": "?"}, origin, locate)
        return replace(problem, prompt=[*problem.messages[:-1], *blank], system=None, columns=row)

    def _problem(self, row: Row, origin: str, locate: Locate) -> Problem:
        layout = find_columns(tuple(row), self.flags)
        prompt, closing, is_chat = self._prompt(row, layout)
        answer = self._answer(row, layout)
        gold, thinking, reply, continuation = self._solution(row, layout, answer, closing)
        if layout.options or layout.option_columns:
            prompt, letter = self._options(row, layout, prompt, answer, gold, origin)
            gold, reply = letter, letter if reply == gold else reply
        system = None
        if layout.system and (isinstance(prompt, str) or prompt[0]["role"] != "system"):
            system = cell_text(self.uses.take(row, layout.system, "system prompt")) or None
        images: tuple[ImageSource, ...] = ()
        if layout.images or not isinstance(prompt, str):
            prompt, sources = self._images(row, layout, prompt)
            images = tuple(conversation.image_source(source, locate) for source in sources)
        if system and not isinstance(prompt, str):
            prompt, system = [{"role": "system", "content": system}, *prompt], None
        tools = self._tools(row, layout) if layout.tools else ()
        self.uses.note_text(row)
        return Problem(
            prompt, gold, origin, row, images, thinking, reply, system, tools, continuation, is_chat
        )

    def _prompt(self, row: Row, layout: Columns) -> tuple[_Prompt, list[Message], bool]:
        """Returns the prompt, the assistant's closing turns, and whether the row is a chat."""
        column, value = first_filled(row, layout.prompt)
        if value is None or (column,) in layout.input:
            raise BadRow(f"the prompt, {'.'.join(layout.prompt[0])!r}, is empty")
        self.uses.add("prompt", column)
        is_stored = isinstance(value, str) and _STORED_MESSAGES.match(value)
        if is_stored and isinstance(value := unpacked(value), str):
            raise BadRow(f"{column!r} starts as a list of messages, but is not valid JSON")
        if (text := conversation.written_text(value)) is not None:
            if is_empty(text):
                raise BadRow(f"the prompt, {column!r}, is empty")
            return self._with_context(row, layout, text), [], False

        messages = conversation.read_messages(value)
        if not any(m["role"] == "user" and not is_empty(m["content"]) for m in messages):
            raise BadRow("the conversation has no message from the user")
        has_answer = bool(first_filled(row, (*layout.gold, *layout.completion))[0])
        name = plain_name(column)
        # As in TRL, a `prompt` is continued, while `messages` hold their own reply.
        holds_reply = name in CHAT or (name not in PROMPT and not has_answer)
        if conversation.ends_in_prefill(messages, holds_reply):
            return messages, [], False
        closing: list[Message] = []
        while messages[-1]["role"] == "assistant":
            if not is_empty((turn := messages.pop())["content"]) or "tool_calls" in turn:
                closing.insert(0, turn)
        if closing and "tool_calls" not in closing[-1] and not first_filled(row, layout.gold)[0]:
            self.uses.add("gold answer", column)
        return messages, closing, holds_reply and bool(closing or not has_answer)

    def _with_context(self, row: Row, layout: Columns, text: str) -> str:
        """Adds Alpaca's input after the instruction, or a passage before its question."""
        if layout.input and (extra := _text(self.uses.take(row, layout.input, "prompt's input"))):
            return f"{text.rstrip()}\n\n{extra}"
        for address in reversed(layout.context):
            column, value = first_filled(row, (address,))
            if passage := _passage(value):
                self.uses.add("prompt's context", column)
                text = text if passage in text else f"{passage}\n\n{text.lstrip()}"
        return text

    def _answer(self, row: Row, layout: Columns) -> Any:
        column, value = first_filled(row, layout.gold)
        is_verdict = layout.completion and not self.flags.gold and plain_name(column) == "label"
        if not column or (is_verdict and str(value).lower() in ("true", "false")):
            return None  # in TRL's unpaired preference rows, `label` judges the completion
        self.uses.add("gold answer", column)
        return value

    def _solution(
        self, row: Row, layout: Columns, answer: Any, closing: list[Message]
    ) -> tuple[str | None, str | None, str | None, tuple[Message, ...]]:
        """Returns the problem's gold, thinking, reply and continuation."""
        imitated, thinking, turns = answer, None, closing
        if layout.thinking:
            thinking = cell_text(self.uses.take(row, layout.thinking, "thinking"))
        if closing:
            imitated = None
        elif layout.reply or layout.completion:
            column, value = first_filled(row, layout.reply)
            if not column and answer is None:
                column, value = first_filled(row, layout.completion)
            if column and value is not answer:
                self.uses.add("reply", column)
                imitated = value
        if imitated is not None:
            turns = _reply_turns(imitated)
        if turns:
            last = turns[-1]
            written = conversation.text_of(last["content"]).strip()
            thinking = cell_text(last.get("reasoning_content") or last.get("thinking")) or thinking
        else:
            written = _text(imitated)
        working, reply = (None, written) if _is_structured(imitated) else split_working(written)

        if _is_structured(answer):
            gold = _text(answer)
        elif answer is None:
            gold = final_answer(reply) if closing and "tool_calls" not in closing[-1] else ""
        else:
            gold = final_answer(reply if answer is imitated else split_working(_text(answer))[1])
        if answer is None and isinstance(imitated, str) and reply == written and not turns:
            reply = cleaned(imitated)  # a completion's indentation joins it to a raw prompt
        return gold or None, thinking or working, reply or None, tuple(turns)

    def _options(
        self, row: Row, layout: Columns, prompt: _Prompt, answer: Any, gold: str | None, origin: str
    ) -> tuple[_Prompt, str | None]:
        """Returns the prompt with its options, and the gold answer as a letter."""
        column, cell = first_filled(row, layout.options)
        columns = [column]
        if not column:
            columns = [name for name in layout.option_columns if not is_empty(row[name])]
            cell = [row[name] for name in columns]
            if columns and len(columns[0]) == 1 and not _LETTER.fullmatch(gold or ""):
                return prompt, gold  # columns named A and B may be anything
        if options := read_options(cell):
            added = options.listed_after(_question(prompt))
            if gold is not None:
                # A table stores MMLU's integers as text, as it does the list of choices.
                is_number = isinstance(cell, str) or isinstance(answer, int | float)
                is_mmlu = plain_name(column) == "choices" and is_number and gold.isdecimal()
                gold = self._letters.letter(gold, options, is_mmlu, origin)
        elif not (added := written_options(cell) or ""):
            return prompt, gold
        for name in columns:
            self.uses.add("options", name)
        return (
            prompt if added in _question(prompt) and not options else add_to_question(prompt, added)
        ), gold

    def _images(self, row: Row, layout: Columns, prompt: _Prompt) -> tuple[_Prompt, list[Any]]:
        cell = unpacked(self.uses.take(row, layout.images, "images"))
        listed = cell if isinstance(cell, list | tuple) else [cell]
        sources = [source for source in listed if source is not None]
        if isinstance(prompt, str):
            if not (sources and conversation.has_image_mark(prompt)):
                return prompt, sources
            prompt = [{"role": "user", "content": prompt}]
        return prompt, conversation.take_images(prompt, sources)

    def _tools(self, row: Row, layout: Columns) -> tuple[Message, ...]:
        column, cell = first_filled(row, layout.tools)
        if tools := read_tools(cell):
            self.uses.add("tools", column)
        return tools


def _blank_prompt(row: Row) -> list[Message]:
    """The row's prompt, if that is missing or has nothing from the user yet."""
    if is_empty(value := unpacked(row.get("prompt"))):
        return [{"role": "user", "content": ""}]
    messages = conversation.read_messages(value) if _is_messages(value) else []
    return [] if any(m["role"] == "user" and m["content"] for m in messages) else messages


def _is_messages(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and isinstance(value[-1], dict) and {"role", "content"} <= value[-1].keys()


def _reply_turns(value: Any) -> list[Message]:
    """The messages of a reply that is stored as a conversation, as TRL's `completion` may be."""
    if isinstance(value, str) and _STORED_MESSAGES.match(value):
        value = unpacked(value)
    calls = isinstance(value, list) and any(
        isinstance(t, dict) and "tool_calls" in t for t in value
    )
    return conversation.read_messages(value) if calls or _is_messages(value) else []


def _is_structured(value: Any) -> bool:
    """Whether the cell is an object or a list of values, and not a text or a conversation."""
    is_nested = isinstance(value, dict | list | tuple)
    return is_nested and cell_text(value) is None and not _reply_turns(value)


def _text(value: Any) -> str:
    """A cell's text: of a conversation its last message, and of an object or a list its JSON."""
    if value is None:
        return ""
    if turns := _reply_turns(value):
        return conversation.text_of(turns[-1]["content"]).strip()
    if _is_structured(value):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return cell_text(value) or ""


def _passage(value: Any) -> str | None:
    """The text of a passage or of a list of passages. An object is left to the rewards."""
    listed = unpacked(value)
    if isinstance(listed, list) and all(isinstance(item, str) for item in listed):
        return "\n\n".join(filter(None, map(cell_text, listed)))
    return None if isinstance(listed, dict) else cell_text(value)


def _last_question(messages: list[Message]) -> int:
    return max(n for n, message in enumerate(messages) if message["role"] == "user")


def _question(prompt: _Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return conversation.text_of(prompt[_last_question(prompt)]["content"])


def add_to_question(prompt: _Prompt, text: str) -> _Prompt:
    """Puts `text` on a new line after the user's last words."""
    if isinstance(prompt, str):
        return f"{prompt.rstrip()}\n{text}"
    at = _last_question(prompt)
    content = prompt[at]["content"]
    if isinstance(content, str):
        content = f"{content.rstrip()}\n{text}"
    else:
        content = [*content, {"type": "text", "text": f"\n{text}"}]
    return [*prompt[:at], prompt[at] | {"content": content}, *prompt[at + 1 :]]
