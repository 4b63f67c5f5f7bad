"""Turns a chat request into the prompt's token ids, and refuses one that is too long."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from pmetal.errors import InputError
from pmetal.models.chat import Chat, PromptTooLong
from pmetal.records import Message, Prompt, Turn
from pmetal.server.conversation import ConversationAdapter
from pmetal.server.schema import APIError, ChatRequest

_CHARACTER_TOKENS = 4  # the most tokens that one character can be split into


class PromptRenderer:
    """Applies the chat template and the tokenizer. Both can be slow: call it off the event loop."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._settings = chat, chat.settings
        self._adapter = ConversationAdapter(chat)

    def render(self, body: ChatRequest, earlier: Sequence[Turn] = ()) -> Prompt:
        """Returns the prompt. `earlier` holds the turns already sampled in this conversation."""
        return self.render_messages(body.conversation, body.offered_tools, earlier)

    def render_messages(
        self, messages: list[Message], tools: Sequence[Message], earlier: Sequence[Turn] = ()
    ) -> Prompt:
        """As `render`, for messages that are already in the form that templates take."""
        # Each takes a token or more, and some templates take time quadratic in their number.
        parts = len(tools) + sum(len(m.get("tool_calls", ())) or 1 for m in messages)
        if parts > self._settings.max_seq_len:
            raise self._too_long(f"{parts} messages, tools and tool calls")
        try:
            messages = self._chat.instruct(self._adapter.adapt(messages))
            prompt = self._chat.render_messages(messages, list(tools))
        except PromptTooLong as error:
            raise APIError(400, str(error), "context_length_exceeded", "messages") from None
        except InputError as error:
            raise APIError(400, str(error), "invalid_value", "messages") from None
        if not prompt.images:  # a placeholder that the model sampled would pass for an image's
            prompt = replace(prompt, ids=self._splice(prompt.ids, earlier))
        if len(prompt.ids) > self._settings.max_seq_len:
            raise self._too_long(f"{len(prompt.ids)} tokens")
        return prompt

    def _too_long(self, size: str) -> APIError:
        message = f"The prompt has {size}, and --max-seq-len is {self._settings.max_seq_len}."
        return APIError(400, message, "context_length_exceeded", "messages")

    def _splice(self, ids: tuple[int, ...], earlier: Sequence[Turn]) -> tuple[int, ...]:
        """Returns ids for the same text that start with the sampled ids of an earlier turn.

        A model may sample other tokens than the tokenizer would choose for their text. Without
        this, each later turn would need its own KV cache, and training would need a separate copy
        of the history for it. The latest turn that the prompt continues is used.
        """
        decode = self._chat.decode
        text = decode(ids) if earlier else ""
        for turn in reversed(earlier):
            written = turn.ids[:-1] if turn.ids[-1] in self._chat.stop_ids else turn.ids
            head = turn.context + written
            if not text.startswith(known := decode(head)):
                continue  # the template or the app has rewritten this turn

            def covers(end: int, known: str = known) -> bool:
                return decode(ids[:end]).startswith(known)

            first = bisect.bisect_left(range(len(ids)), True, key=covers)
            for seam in range(first, first + _CHARACTER_TOKENS):
                if decode(head + ids[seam:]) == text:
                    return head + ids[seam:]
        return ids
