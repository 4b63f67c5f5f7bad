"""Renders prompts with a run of placeholder tokens for each image. It reads only their sizes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.models.messages import as_parts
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
        """A client's image is a part `{"type": "image", "image": BYTES}`."""
        images: list[bytes] = []

        def placed(part: Message) -> Message:
            if "text" in part:
                return part
            if not isinstance(part.get("image"), bytes):
                raise InputError("A message has a part that is neither text nor an image's bytes.")
            images.append(part["image"])
            return _IMAGE

        messages = [
            m | {"content": list(map(placed, m["content"]))}
            if isinstance(m.get("content"), list)
            else m
            for m in messages
        ]
        prompt = super().render_messages(messages, tools)
        return self.expand(replace(prompt, images=tuple(images))) if images else prompt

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
