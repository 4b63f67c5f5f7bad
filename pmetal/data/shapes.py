"""A row of any recognised shape, as a `Problem`."""

import re
from dataclasses import dataclass, field
from typing import Any

from pmetal.data import conversation
from pmetal.data.cells import cell_text, cleaned
from pmetal.data.columns import Columns, find_columns, first_filled, plain_name, unpacked
from pmetal.data.conversation import Locate
from pmetal.data.gold import final_answer, split_working
from pmetal.data.options import gold_letter, lettered, options_text
from pmetal.data.rows import BadRow, ColumnFlags, Row
from pmetal.records import ImageSource, Message, Problem

_STORED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


@dataclass
class Recogniser:
    """Makes problems of rows, and notes which columns it took for what."""

    flags: ColumnFlags
    verbatim: bool = False  # a raw prompt's first and last white space is part of it
    taken: dict[tuple[str, str], None] = field(default_factory=dict)  # (use, column), in order

    def problem(self, row: Row, origin: str, locate: Locate) -> Problem:
        layout = find_columns(tuple(row), self.flags)
        prompt, last_turn = self._prompt(row, layout)
        answer = self._take(row, layout.gold, "gold answer")
        gold, thinking, reply = self._solution(row, layout, answer, last_turn)
        if layout.options:
            column, value = first_filled(row, layout.options)
            if options := lettered(unpacked(value)):
                self.taken["options", column] = None
                prompt = _followed_by(prompt, options_text(options, _question(prompt)))
                if gold is not None:
                    is_index = type(answer) is int and plain_name(column) == "choices"  # MMLU's
                    letter = gold_letter(gold, options, is_index=is_index)
                    gold, reply = letter, letter if reply == gold else reply
        images: tuple[ImageSource, ...] = ()
        if layout.images or not isinstance(prompt, str):
            prompt, sources = self._images(row, layout, prompt)
            images = tuple(conversation.image_source(source, locate) for source in sources)
        return Problem(prompt, gold, origin, row, images, thinking, reply)

    def sentence(self) -> str:
        columns: dict[str, list[str]] = {"prompt": []}
        for use, column in self.taken:
            columns.setdefault(use, []).append(repr(column))
        uses = [f"the {use} from {' or '.join(names)}" for use, names in columns.items()]
        ending = "" if "gold answer" in columns else "; no column gives a gold answer"
        return f"Took {', '.join(uses)}{ending}."

    def _take(self, row: Row, addresses: tuple[tuple[str, ...], ...], use: str) -> Any:
        column, value = first_filled(row, addresses)
        if column:
            self.taken[use, column] = None
        return value

    def _prompt(self, row: Row, layout: Columns) -> tuple[str | list[Message], Message | None]:
        """What the policy may see, and the assistant's closing turn, which it may not."""
        column, value = first_filled(row, layout.prompt)
        if value is None or (column,) in layout.input:
            raise BadRow(f"the prompt, {'.'.join(layout.prompt[0])!r}, is empty")
        self.taken["prompt", column] = None
        is_stored = isinstance(value, str) and _STORED_MESSAGES.match(value)
        if is_stored and isinstance(value := unpacked(value), str):
            raise BadRow(f"{column!r} starts as a list of messages, but is not valid JSON")
        prompt: str | list[Message]
        last_turn = None
        if (text := cell_text(value)) == "":
            raise BadRow(f"the prompt, {column!r}, is empty")
        if text is not None:
            text = cleaned(value) if self.verbatim and isinstance(value, str) else text
            extra = layout.input and cell_text(self._take(row, layout.input, "prompt's input"))
            prompt = f"{text}\n\n{extra}" if extra else text
        else:
            prompt = conversation.read_messages(value)
            while prompt and prompt[-1]["role"] == "assistant":
                turn = prompt.pop()
                last_turn = last_turn or turn
            if not any(m["role"] == "user" and m["content"] for m in prompt):
                raise BadRow("the conversation has no message from the user")
            if last_turn and not first_filled(row, layout.gold)[0]:
                self.taken["gold answer", column] = None
        if layout.system and (system := self._take(row, layout.system, "system prompt")):
            prompt = _as_messages(prompt)
            if prompt[0]["role"] != "system":
                prompt.insert(0, {"role": "system", "content": cell_text(system) or ""})
        return prompt, last_turn

    def _solution(
        self, row: Row, layout: Columns, answer: Any, last_turn: Message | None
    ) -> tuple[str | None, str | None, str | None]:
        """(gold, thinking, reply)"""
        graded = _reply_text(answer)
        imitated, thinking = graded, None
        if layout.reply:
            imitated = _reply_text(first_filled(row, layout.reply)[1]) or graded
        if layout.thinking:
            thinking = cell_text(self._take(row, layout.thinking, "thinking"))
        if last_turn:
            imitated = conversation.text_of(last_turn["content"]).strip()
            stated = last_turn.get("reasoning_content") or last_turn.get("thinking")
            thinking = cell_text(stated) or thinking
            graded = imitated if answer is None else graded
        elif not imitated and layout.completion:
            imitated = _reply_text(first_filled(row, layout.completion)[1])
        working, reply = split_working(imitated or "")
        marked = reply if graded == imitated else split_working(graded or "")[1]
        return final_answer(marked) or None, thinking or working, reply or None

    def _images(
        self, row: Row, layout: Columns, prompt: str | list[Message]
    ) -> tuple[str | list[Message], list[Any]]:
        cell = unpacked(self._take(row, layout.images, "images"))
        listed = cell if isinstance(cell, list | tuple) else [cell]
        sources = [source for source in listed if source is not None]
        if isinstance(prompt, str) and not (sources and conversation.has_image_mark(prompt)):
            return prompt, sources
        messages = _as_messages(prompt)
        return messages, conversation.take_images(messages, sources)


def _reply_text(value: Any) -> str | None:
    """TRL's conversational rows keep the reply as a list of messages."""
    if isinstance(value, list) and value and isinstance(value[-1], dict) and "role" in value[-1]:
        return conversation.text_of(conversation.read_messages(value)[-1]["content"]).strip()
    return None if value is None else cell_text(value)


def _as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _question(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else conversation.text_of(prompt[-1]["content"])


def _followed_by(prompt: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(prompt, str):
        return f"{prompt}\n{text}"
    content = prompt[-1]["content"]
    ending = f"\n{text}" if isinstance(content, str) else [{"type": "text", "text": f"\n{text}"}]
    return [*prompt[:-1], prompt[-1] | {"content": content + ending}]
