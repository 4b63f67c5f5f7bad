"""Prompts with a run of placeholders for each picture. Only the images' sizes are read."""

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
            shown = self._template.render([{"role": "user", "content": [_IMAGE, *as_parts("?")]}])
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
        runs = iter(self._vocabulary.encode_all(list(map(self.processor.expansion, prompt.images))))
        pieces = [next(runs) if token == placeholder else [token] for token in prompt.ids]
        return replace(prompt, ids=tuple(token for piece in pieces for token in piece))

    def _messages(self, problem: Problem) -> list[Message]:
        text = problem.prompt
        if isinstance(text, str) and not (self._raw and self.processor.placeholder in text):
            parts = [_IMAGE] * len(problem.images) + as_parts(text)
            problem = replace(problem, prompt=[{"role": "user", "content": parts}])
        return super()._messages(problem)

    def _filled(self, messages: list[Message], tools: list[Any] | None) -> str:
        """A template that knows only text, such as a base model's, gets the marks as text."""

        def as_text(content: str | list[Message]) -> str:
            return "".join(part.get("text", self.processor.mark) for part in as_parts(content))

        if not self._template_marks:
            messages = [message | {"content": as_text(message["content"])} for message in messages]
        return super()._filled(messages, tools)
