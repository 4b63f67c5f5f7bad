"""What a reward model reads: its own template and tokenizer, cut to its length.

The start of the prompt is cut first, and then the end of the completion.
"""

import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pmetal.errors import InputError
from pmetal.records import Message

_FIELD = re.compile(r"\{(prompt|completion)\}")
_Turns = list[tuple[str, str]]  # role and text


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: list[int]
    segments: list[int]  # BERT's token types


@dataclass(frozen=True, slots=True)
class InputFormat:
    tokenizer: Any
    template: str | None
    max_length: int
    pairs: bool  # an encoder takes the prompt and the completion as two segments

    def encode(self, prompt: str | list[Message], completion: str) -> Encoded:
        """Too long an input loses the prompt's start, and only then the completion's end."""
        turns = _turns(prompt)
        if len((whole := self._encode(turns, completion)).ids) <= self.max_length:
            return whole
        size = sum(len(text) for _, text in turns)
        bare = _without_start(turns, size)
        fitted = self._least_cut(size, lambda n: self._encode(_without_start(turns, n), completion))
        end = len(completion)
        fitted = fitted or self._least_cut(end, lambda n: self._encode(bare, completion[: end - n]))
        if fitted is None:
            raise InputError("the template alone is longer than --reward-model-max-length")
        return fitted

    def _least_cut(self, most: int, cut: Callable[[int], Encoded]) -> Encoded | None:
        """Removes the fewest characters that make the text fit. The template's tokens are kept."""

        def fits(characters: int) -> bool:
            return len(cut(characters).ids) <= self.max_length

        return cut(bisect.bisect_left(range(most), True, key=fits)) if fits(most) else None

    def _encode(self, turns: _Turns, completion: str) -> Encoded:
        prompt = "\n\n".join(text for _, text in turns)
        if self.template is not None:
            fields = {"prompt": prompt, "completion": completion}
            text = _FIELD.sub(lambda field: fields[field[1]], self.template)
            has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            found = self.tokenizer(text, add_special_tokens=not has_bos)
        elif self.tokenizer.chat_template:
            turns = [*turns, ("assistant", completion)]
            messages = [{"role": role, "content": text} for role, text in turns]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False)
            found = self.tokenizer(text, add_special_tokens=False)
        elif self.pairs and prompt:
            found = self.tokenizer(prompt, completion)
        else:
            found = self.tokenizer(prompt + completion)
        ids = found["input_ids"]
        return Encoded(ids, found.get("token_type_ids") or [0] * len(ids))


def _turns(prompt: str | list[Message]) -> _Turns:
    if isinstance(prompt, str):
        return [("user", prompt)]
    return [(message["role"], _text(message.get("content") or "")) for message in prompt]


def _text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)


def _without_start(turns: _Turns, characters: int) -> _Turns:
    """Emptied turns go too, up to a user's: templates insist that the roles alternate."""
    kept: _Turns = []
    for role, text in turns:
        if role == "user" and not any(text for _, text in kept):
            kept = []
        kept.append((role, text[characters:]))
        characters = max(0, characters - len(text))
    return kept
