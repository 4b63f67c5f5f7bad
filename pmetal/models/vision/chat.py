"""Renders prompts with a run of placeholder tokens for each image. It reads only their sizes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.models.template import as_parts
from pmetal.models.vision.processors import Processor
from pmetal.records import Message, Problem, Prompt

_IMAGE: Message = {"type": "image"}


class VisionChat(Chat):
    """A `Chat` for a vision-language model, whose rows may have images."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Any,
        settings: PromptSettings,
        processor: Processor,
        **options: Any,
    ) -> None:
        super().__init__(folder, tokenizer, settings, **options)
        self.processor = processor
        try:
            shown = self.template.render([{"role": "user", "content": [_IMAGE, *as_parts("?")]}])
        except InputError:
            shown = ""
        self._template_marks = processor.mark in shown

    def render_messages(self, messages: list[Message], tools: list[Any] | None = None) -> Prompt:
        contents = [message.get("content") for message in messages]
        parts = [part for content in contents if isinstance(content, list) for part in content]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise InputError("Only a dataset's rows can carry images. Send text alone.")
        return super().render_messages(messages, tools)

    def content(self, parts: list[Message]) -> str | list[Message]:
        return parts if _IMAGE in parts else super().content(parts)

    def expand(self, prompt: Prompt) -> Prompt:
        placeholder = self.processor.placeholder_id
        if (places := prompt.ids.count(placeholder)) != len(prompt.images):
            raise InputError(
                f"The prompt has {places} places for its {len(prompt.images)} images. Put images "
                f"in user messages, or give a --chat-template that writes {self.processor.mark} "
                "once for each."
            )
        runs = iter(self.vocabulary.encode_all(list(map(self.processor.expansion, prompt.images))))
        pieces = [next(runs) if token == placeholder else [token] for token in prompt.ids]
        return replace(prompt, ids=tuple(token for piece in pieces for token in piece))

    def conversation(self, problem: Problem) -> list[Message]:
        """Puts the images of a text prompt before its text, unless raw text places them itself."""
        text = problem.prompt
        if isinstance(text, str) and not (self.is_raw and self.processor.placeholder in text):
            parts = [_IMAGE] * len(problem.images) + as_parts(text if self.is_raw else text.strip())
            messages = [*problem.messages[:-1], {"role": "user", "content": parts}]
            problem = replace(problem, prompt=messages)
        return super().conversation(problem)

    def apply_template(
        self, messages: list[Message], tools: Sequence[Message], *, reply: bool = True
    ) -> str:
        """Writes each image's mark into the text, if the template cannot handle image parts."""

        def as_text(content: str | list[Message]) -> str:
            return "".join(part.get("text", self.processor.mark) for part in as_parts(content))

        if not self._template_marks:
            messages = [message | {"content": as_text(message["content"])} for message in messages]
        return super().apply_template(messages, tools, reply=reply)
