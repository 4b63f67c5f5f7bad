"""How each kind of model marks its thinking, and the translation to and from `<think>` tags.

Only token ids hold a model's own marks. Rewards, logs, datasets and the server's clients all see
`<think>...</think>` and then the answer, whatever the model.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from pmetal.models.tool_prompts import CALL_END, CALL_START
from pmetal.models.vocabulary import END_THINK, THINK

_BLOCK = re.compile(rf"\s*{THINK}\s*(.*?)(?:{END_THINK}\s*(.*))?", re.DOTALL)
_TAG = re.compile(r"(</?think(?:ing)?)>")


@dataclass(frozen=True)
class ThinkingMarks:
    """The text before and after a block of thinking."""

    start: str
    end: str
    tokens: tuple[str, ...] = ()  # the control tokens in the marks
    padding: str = ""  # between each mark and the thought

    @property
    def empty(self) -> str:
        """A block that is closed at once, which tells the model not to think."""
        return f"{self.start}{self.padding}{self.end}"

    @property
    def signs(self) -> tuple[str, ...]:
        """What `read` looks for. A streamed reply cannot be read past a part of one of these."""
        return (self.start, *self.tokens) if self.tokens else ()

    def are_open(self, prompt: str) -> bool:
        """Whether the prompt ends by opening a block."""
        return prompt.rstrip().endswith((THINK, self.start))

    def read(self, text: str) -> str:
        """A reply that the model wrote, or the start of one, with `<think>` tags as its marks."""
        if not self.tokens:
            return text
        opening = re.escape(self.tokens[0])
        label = re.escape(self.start.removeprefix(self.tokens[0]))
        block = rf"{opening}(?:{label})?(.*?)(?={re.escape(self.end)}|\Z)"
        text = re.sub(block, lambda m: _opened(m[1]), text, flags=re.DOTALL)
        return text.replace(self.end, END_THINK)

    def write(self, text: str, is_open: bool = False, has_calls: bool = False) -> str:
        """A reply that may start with a `<think>` block, as the model would write it.

        `is_open` says that the prompt has opened the block, and `has_calls` that calls follow.
        """
        if not self.tokens:
            return text
        if not (block := _BLOCK.fullmatch(THINK * is_open + text)):
            return self._answer(text, has_calls)
        thought, answer = block.groups()
        opening = "" if is_open else self.start + self.padding
        if answer is None:
            return opening + thought
        thought = thought.rstrip() + self.padding if thought else ""
        return opening + thought + self.end + self._answer(answer, has_calls)

    def _answer(self, text: str, has_calls: bool) -> str:
        return text


_ANALYSIS, _NEXT_MESSAGE = "<|channel|>analysis", "<|end|><|start|>assistant"
_MESSAGE = re.compile(
    r"(?P<header>(?: ?to=|<\|start\|>|<\|channel\|>).*?(?:<\|message\|>|\Z))?"
    r"(?P<body>.*?)(?:(?P<end><\|end\|>)|(?=<\|start\|>|<\|channel\|>)|\Z)",
    re.DOTALL,
)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Channels(ThinkingMarks):
    """gpt-oss's form: a reply is several messages, each with a header that names its channel.

    Thinking is on `analysis`, and the answer on `final`. A message with a recipient is a call.
    """

    @property
    def signs(self) -> tuple[str, ...]:
        return ("to=", " to=", *self.tokens)

    def read(self, text: str) -> str:
        """Also writes each call as JSON in `<tool_call>` tags."""
        return _MESSAGE.sub(self._read_message, text)

    def _read_message(self, message: re.Match[str]) -> str:
        header, body = message["header"], message["body"].replace("<|message|>", "")
        is_closed = message.end("body") < len(message.string)
        if not header:  # the prompt wrote it. An answer would end with a stop token instead
            return body + END_THINK * bool(message["end"])
        if not header.endswith("<|message|>"):
            return ""
        if recipient := _RECIPIENT.search(header):
            return _tagged_call(recipient[1], body)
        if _ANALYSIS in header:
            return _opened(body) + END_THINK * is_closed
        return body + "\n" * is_closed

    def _answer(self, text: str, has_calls: bool) -> str:
        if not has_calls:
            return f"<|channel|>final<|message|>{text}"
        return text and f"<|channel|>commentary<|message|>{text}{_NEXT_MESSAGE}"


TAGS = ThinkingMarks(THINK, END_THINK)
_OWN_MARKS = (
    ThinkingMarks("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), "\n"),  # Gemma
    ThinkingMarks("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),  # Mistral
    Channels(
        f"{_ANALYSIS}<|message|>",
        _NEXT_MESSAGE,
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    ),
)


def marks_of_tokens(added_tokens: Collection[str]) -> ThinkingMarks | None:
    """Marks other than the tags that a model with these tokens may write, whatever its template."""
    return next((m for m in _OWN_MARKS if all(t in added_tokens for t in m.tokens)), None)


def marks_of_template(source: object) -> ThinkingMarks:
    """The marks that a chat template writes, in which a model is asked and taught to think."""
    return next((m for m in _OWN_MARKS if all(t in str(source) for t in m.tokens)), TAGS)


def _opened(thought: str) -> str:
    """A thought may speak of the tags, which must then not end it."""
    return THINK + _TAG.sub(r"\1 >", thought)


def _tagged_call(name: str, arguments: str) -> str:
    """The tags are closed only once the arguments are whole, so a longer text only adds to this."""
    opening = f'{CALL_START}\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    arguments = arguments.lstrip().replace(CALL_END, f"{CALL_END[:-1]}\\u003e")
    try:
        _, end = json.JSONDecoder().raw_decode(arguments if arguments.startswith("{") else "")
    except (ValueError, RecursionError):
        return opening + arguments
    return f"{opening}{arguments[:end]}}}\n{CALL_END}{arguments[end:]}"
