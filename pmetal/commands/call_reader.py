"""Gives the rewards the server's parser of tool calls, which they cannot import themselves."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pmetal.records import Completion, Group, Message
from pmetal.rewards.scorer import Scorer
from pmetal.rewards.thinking import split_thinking

if TYPE_CHECKING:
    from pmetal.models.chat import Chat

_MARK_TOKENS = 32  # more than any mark that opens a thinking block has


def read_calls_as(chat: "Chat | None", scorer: Scorer) -> None:
    """Lets the rewards read tool calls as this model writes them, or with none, as most do."""

    @functools.cache
    def make_parser() -> Callable[..., Any]:
        from pmetal.server.tool_calls import ToolCallParser  # which imports mlx-lm, slowly
        from pmetal.server.tool_formats import detect_format

        if chat is None:
            return ToolCallParser
        return functools.partial(ToolCallParser, format=detect_format(chat))

    if chat is None:
        # With no model, nothing has imported MLX yet. If the scorer's thread were the first to,
        # the process would abort as it exits.
        make_parser()

    def read(completion: Completion, group: Group, tools: Sequence[Message]) -> list[Message]:
        # A completion's text has lost its special tokens, with which some models mark a call.
        text, is_open = completion.text, group.prompt.opens_thinking
        if chat:
            turn = completion.turns[-1]
            text = chat.marks.read(chat.decode(turn.ids))
            is_open |= chat.marks.are_open(chat.decode(turn.context[-_MARK_TOKENS:]))
        reply = split_thinking(text, is_open).reply or ""
        _, calls = make_parser()(tools).split(reply, completion.truncated)
        return [{"name": call.name, "arguments": call.arguments} for call in calls]

    for weighted in scorer.rewards:
        weighted.reward.read_calls_with(read)
