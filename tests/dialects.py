"""What each family's model writes, and a chat for each tiny template, with no weights."""

import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pmetal.config.sections import PromptSettings
from pmetal.models.chat import ASK_FOR_BOX, Chat
from pmetal.models.vocabulary import load_tokenizer
from tests.server.scripted import ScriptedEngine
from tests.tiny import write_tokenizer

_ROOT = tempfile.TemporaryDirectory(prefix="pmetal-dialects-")


@dataclass(frozen=True)
class Writing:
    """The pieces of a reply, in which `%s` is the text."""

    answer: str  # with its stop token
    call: str  # of look(at="é"), with its stop token
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"

    def thought(self, text, prompt):
        return self.opening * (not prompt.opens_thinking) + text + self.closing


_JSON = '{"name": "look", "arguments": {"at": "é"}}'
_TAGGED = f"<tool_call>\n{_JSON}\n</tool_call>"
_XML = "<tool_call>\n<function=look>\n<parameter=at>\né\n</parameter>\n</function>\n</tool_call>"


def _ending(stop, call=_TAGGED):
    return Writing(f"%s{stop}", call + stop)


_GEMMA4 = Writing(
    "%s<turn|>",
    '<|tool_call>call:look{at:<|"|>é<|"|>}<tool_call|><|tool_response>',
    "<|channel>thought\n",
    "\n<channel|>",
)
_MINISTRAL = _ending("</s>", '[TOOL_CALLS]look[ARGS]{"at": "é"}')
WRITING = {
    "qwen3_5": _ending("<|im_end|>", _XML),
    "gemma2": _ending("<end_of_turn>"),
    "gemma3": _ending("<end_of_turn>"),
    "gemma4": _GEMMA4,
    "gemma4_large": _GEMMA4,
    "smollm3": _ending("<|im_end|>"),
    "phi3": _ending("<|end|>"),
    "phi4_mini": _ending("<|end|>"),
    "ministral3": _MINISTRAL,
    "ministral3_reasoning": replace(_MINISTRAL, opening="[THINK]", closing="[/THINK]"),
    "granite": _ending("<|end_of_text|>", f"<|tool_call|>[{_JSON}]"),
    "granitemoehybrid": _ending("<|end_of_text|>"),
    "olmo3": Writing("%s<|endoftext|>", '<function_calls>look(at="é")</function_calls><|im_end|>'),
    "olmo3_think": Writing("%s<|endoftext|>", f"{_TAGGED}<|im_end|>"),
    "lfm2": _ending("<|im_end|>", '<|tool_call_start|>[look(at="é")]<|tool_call_end|>'),
    "lfm2_5": _ending("<|im_end|>", "<|tool_call_start|>[look(at='é')]<|tool_call_end|>"),
    "gpt_oss": Writing(
        "<|channel|>final<|message|>%s<|return|>",
        ' to=functions.look<|channel|>commentary json<|message|>{"at": "é"}<|call|>',
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
    ),
}
OWN_MARKS = ["gemma4", "ministral3_reasoning", "gpt_oss"]


@cache
def folder_of(dialect):
    """A tokenizer with no config beside it, so only the template can name further stop tokens."""
    write_tokenizer(folder := Path(_ROOT.name, dialect), dialect)
    return folder


@cache
def chat_in(dialect, instruction=ASK_FOR_BOX, **settings):
    return Chat(folder_of(dialect), _tokenizer(dialect), PromptSettings(**settings), instruction)


@cache
def _tokenizer(dialect):
    return load_tokenizer(folder_of(dialect))


class RunOnEngine(ScriptedEngine):
    """Its script writes its own stop token. If that does not stop it, the reply runs on."""

    def __init__(self, chat, script):
        super().__init__(chat, lambda request: script(request) + "RUNS ON")
        self._stop_ids = chat.stop_ids

    def submit(self, request):
        seq = super().submit(request)
        ids = self._remaining[seq]
        del ids[next((n + 1 for n, token in enumerate(ids) if token in self._stop_ids), len(ids)) :]
        return seq
