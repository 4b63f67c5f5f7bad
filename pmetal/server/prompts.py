"""A client's conversation as the model reads it, with its own earlier turns as it wrote them."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Prompt, Turn
from pmetal.server.schema import APIError, ChatRequest

_CHARACTER_TOKENS = 4  # the most that one character takes


class PromptRenderer:
    def __init__(self, chat: Chat) -> None:
        self._chat, self._settings = chat, chat.settings

    def render(self, body: ChatRequest, earlier: Sequence[Turn] = ()) -> Prompt:
        try:
            prompt = self._chat.render_messages(
                self._chat.instruct(body.conversation), body.offered_tools
            )
        except InputError as error:
            raise APIError(400, str(error), "invalid_value", "messages") from None
        prompt = replace(prompt, ids=self._splice(prompt.ids, earlier))
        if len(prompt.ids) > (limit := self._settings.max_seq_len):
            message = f"The prompt has {len(prompt.ids)} tokens, and --max-seq-len is {limit}."
            raise APIError(400, message, "context_length_exceeded", "messages")
        return prompt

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
