"""Writes tools, calls and results as plain text, for a chat template with no place for them."""

import json
from collections.abc import Sequence

from pmetal.models.template import joined
from pmetal.records import Message

CALL_START, CALL_END = "<tool_call>", "</tool_call>"


def describe(tools: Sequence[Message]) -> str:
    """The text for the system prompt that lists the tools and says how to call one."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '{"name": NAME, "arguments": {...}}'
    return (
        f"You have these tools:\n{listed}\nTo call one, write:\n{CALL_START}\n{example}\n{CALL_END}"
    )


def calls_as_text(message: Message) -> Message:
    """Moves a message's tool calls to the end of its text."""
    content = message["content"]
    for call in message.get("tool_calls") or ():
        block = f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"
        content = f"{content}\n{block}" if content else block
    return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}


def spell_out(messages: Sequence[Message]) -> list[Message]:
    """Rewrites tool calls as the assistant's text, and their results as the user's messages."""
    spelled: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], calls_as_text(message)["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        if role == "user" and follows_result:  # some templates need the roles to alternate
            content = joined(spelled.pop()["content"], content)
        follows_result = message["role"] == "tool"
        kept = {k: v for k, v in message.items() if k not in ("tool_calls", "tool_call_id")}
        spelled.append(kept | {"role": role, "content": content})
    return spelled
