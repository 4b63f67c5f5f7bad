"""Encodes and decodes text, such that a control token that a user typed stays ordinary text.

Before the chat template runs, `shield` inserts a marker character into each control token in the
messages, so that the tokenizer matches only the control tokens that the template wrote. `encode`
then removes the markers, and tokenises the text around them without matching added tokens.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pmetal.errors import InputError

THINK, END_THINK = "<think>", "</think>"
_MARKS = range(0xF0000, 0x110000)  # Unicode's private use planes
_PIECE = 8192  # characters that `surely_over` tokenises at a time
SEAM_TOKENS = 8  # the most tokens that cutting a text in two, or joining two texts, can add


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises nothing narrower
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The tokenizer in {folder} needs its own code to run. "
                "Read it, then pass --trust-remote-code."
            ) from None
        raise InputError(f"Cannot load the tokenizer in {folder}: {error!s:.300}") from None


class Vocabulary:
    """Wraps a tokenizer, and knows which of its tokens are control tokens."""

    def __init__(self, tokenizer: Any, template_text: str) -> None:
        """Added tokens that occur in `template_text` are control tokens, even if not special."""
        self._tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        self._size = max(len(tokenizer), max(self._added, default=0) + 1)
        self.control: dict[str, int] = {
            token.content: number
            for number, token in self._added.items()
            if (token.special or token.content in template_text)
            and len(token.content.strip()) > 1
            and token.content not in (THINK, END_THINK)
        }
        self.special = frozenset(
            number
            for number, token in self._added.items()
            if token.special and token.content not in (THINK, END_THINK)
        )
        longest_first = sorted(self.control, key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        bos = tokenizer.bos_token_id
        self._bos = bos if tokenizer.encode("a")[0] == bos else None

    def shield(self, value: Any) -> tuple[Any, str]:
        """Marks the control tokens in all strings of `value`. Returns it and the marker, or ""."""
        text = "\0".join(_strings(value))
        if not self.control_pattern.search(text):
            return value, ""
        used = set(text)
        if not (mark := next((chr(code) for code in _MARKS if chr(code) not in used), "")):
            raise InputError("The text holds every private-use character. Remove some of them.")
        return self._marked(value, mark), mark

    def encode(self, text: str, mark: str = "") -> list[int]:
        """The ids of `text`, with no BOS or EOS added. `mark` is the marker from `shield`."""
        if not mark:
            return self.encode_all([text])[0]
        if not self._tokenizer.is_fast:  # it gives no offsets, so the text is cut at each marker
            return [token for ids in self.encode_all(text.split(mark)) for token in ids]
        encoded = self._call([text], return_offsets_mapping=True)
        tokens = zip(encoded["input_ids"][0], encoded["offset_mapping"][0], strict=True)
        ids: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (begin, end) in tokens:
            if token in self._added and self._added[token].content in text[begin:end]:
                ids += [*self._spelled(text[start:begin], mark, stretch), token]
                stretch, start = [], end
            else:
                stretch.append(token)
        return ids + self._spelled(text[start:], mark, stretch)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return self._call(texts)["input_ids"]

    def surely_over(self, text: str, limit: int, *, mark: str = "", trim: bool = False) -> bool:
        """Whether `text` has far more than `limit` tokens. False means that it may have fewer.

        The text is tokenised a piece at a time, until the count passes twice the limit, so the
        cost follows the limit and not the text. With `trim`, white space at the ends of a piece
        is not counted, for a text that a template may yet trim.
        """
        tokens = 0
        for start in range(0, len(text) - _PIECE, _PIECE):
            piece = text[start : start + _PIECE].replace(mark, "").encode(errors="ignore").decode()
            tokens += max(0, len(self.encode(piece.strip() if trim else piece)) - SEAM_TOKENS)
            if tokens > 2 * limit:
                return True
        return False

    def with_one_bos(self, ids: list[int]) -> list[int]:
        """Gives `ids` exactly one BOS if the tokenizer adds one, whatever the template wrote."""
        if self._bos is None:
            return ids
        start = next((i for i, token in enumerate(ids) if token != self._bos), len(ids))
        return [self._bos, *ids[start:]]

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self._size]  # a model's head may be padded
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def _call(self, texts: list[str], **options: bool) -> Any:
        options |= {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)

    def _marked(self, value: Any, mark: str) -> Any:
        if isinstance(value, str):
            return self.control_pattern.sub(lambda t: t[0][:1] + mark + t[0][1:], value)
        if isinstance(value, dict):
            return {self._marked(k, mark): self._marked(v, mark) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(item, mark) for item in value]
        return value

    def _spelled(self, text: str, mark: str, ids: list[int]) -> list[int]:
        """Tokenises marked text with the tokenizer's pipeline, but matches no added token."""
        if mark not in text:
            return ids
        text, steps = text.replace(mark, ""), self._tokenizer.backend_tokenizer
        if steps.normalizer is not None:
            text = steps.normalizer.normalize_str(text)
        words = [text]
        if steps.pre_tokenizer is not None:
            words = [word for word, _ in steps.pre_tokenizer.pre_tokenize_str(text)]
        ids = []
        for token in (token for word in words for token in steps.model.tokenize(word)):
            if token.value in self.control:  # it is an ordinary piece of this vocabulary too
                ids += [
                    piece.id for letter in token.value for piece in steps.model.tokenize(letter)
                ]
            else:
                ids.append(token.id)
        return ids


def _strings(value: Any) -> Collection[str]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return [s for item in value for s in _strings(item)] if isinstance(value, list | tuple) else ()
