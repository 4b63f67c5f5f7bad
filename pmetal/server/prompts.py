"""A client's conversation as the model reads it, with its own earlier turns as it wrote them."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from pmetal.errors import InputError
from pmetal.models.chat import ASK_FOR_THINKING, Chat
from pmetal.models.template import joined
from pmetal.records import Message, Prompt, Turn
from pmetal.server.schema import APIError, ChatRequest
from pmetal.server.tool_calls import describe, spell_out

_CHARACTER_TOKENS = 4  # the most that one character takes


class PromptRenderer:
    def __init__(self, chat: Chat) -> None:
        self._chat, self._settings = chat, chat.settings
        self._takes_tools = _shows_tools(chat)

    def render(self, body: ChatRequest, earlier: Sequence[Turn] = ()) -> Prompt:
        messages, tools = self._instructed(body.conversation), body.offered_tools
        if not self._takes_tools:
            messages = spell_out(_add_to_system(messages, describe(tools)) if tools else messages)
            tools = []
        try:
            prompt = self._chat.render_messages(messages, tools)
        except InputError as error:
            raise APIError(400, str(error), "invalid_value", "messages") from None
        prompt = replace(prompt, ids=self._splice(prompt.ids, earlier))
        if len(prompt.ids) > (limit := self._settings.max_seq_len):
            message = f"The prompt has {len(prompt.ids)} tokens, and --max-seq-len is {limit}."
            raise APIError(400, message, "context_length_exceeded", "messages")
        return prompt

    def _instructed(self, messages: list[Message]) -> list[Message]:
        """As a dataset's row would be, so that a model is served the way it was trained."""
        system = self._settings.system_prompt
        if system and messages[0]["role"] != "system":
            messages = _add_to_system(messages, system)
        if not self._settings.reasoning_rewards or self._settings.chat_template == "none":
            return messages
        if system is None or messages[0]["role"] == "system":
            return _add_to_system(messages, ASK_FOR_THINKING)
        at = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
        asked = messages[at] | {"content": joined(messages[at]["content"], ASK_FOR_THINKING)}
        return [*messages[:at], asked, *messages[at + 1 :]]

    def _splice(self, ids: tuple[int, ...], earlier: Sequence[Turn]) -> tuple[int, ...]:
        """The same text, beginning with the very ids of the latest turn that it goes on from.

        A model may sample other tokens than the tokenizer would choose for their text. Without
        this, each later turn would need its own KV, and its own copy of the history in training.
        """
        decode = self._chat.decode
        text = decode(ids) if earlier else ""
        for turn in reversed(earlier):
            written = turn.ids[:-1] if turn.ids[-1] in self._chat.stop_ids else turn.ids
            head = turn.context + written
            if not text.startswith(known := decode(head)):
                continue  # the template or the app has rewritten it

            def covers(end: int, known: str = known) -> bool:
                return decode(ids[:end]).startswith(known)

            first = bisect.bisect_left(range(len(ids)), True, key=covers)
            for seam in range(first, first + _CHARACTER_TOKENS):
                if decode(head + ids[seam:]) == text:
                    return head + ids[seam:]
        return ids


def _add_to_system(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": joined(first["content"], text)}, *rest]


def _shows_tools(chat: Chat) -> bool:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": "TOOL0", "description": "", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    try:
        return "TOOL0" in chat.render_messages([{"role": "user", "content": "?"}], tools).text
    except InputError:
        return False
