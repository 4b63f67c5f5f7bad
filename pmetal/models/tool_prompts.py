"""Writes tools, calls and results as plain text, for a chat template with no place for them."""

import json
from collections.abc import Callable, Collection, Sequence

from pmetal.models.messages import as_parts, joined
from pmetal.models.vocabulary import END_THINK
from pmetal.records import Message

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
PYTHON_START, PYTHON_END = "<|tool_call_start|>", "<|tool_call_end|>"
LIST_START = "<|tool_call|>"

CallWriter = Callable[[str, Sequence[Message]], str]  # puts calls' functions in a reply's text


def describe(tools: Sequence[Message]) -> str:
    """The text for the system prompt that lists the tools and says how to call one."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '{"name": NAME, "arguments": {...}}'
    return (
        f"You have these tools:\n{listed}\nTo call one, write:\n{CALL_START}\n{example}\n{CALL_END}"
    )


def write_tagged(content: str, functions: Sequence[Message]) -> str:
    blocks = (f"{CALL_START}\n{json.dumps(f, ensure_ascii=False)}\n{CALL_END}" for f in functions)
    return "\n".join(filter(None, (content, *blocks)))


def write_python(content: str, functions: Sequence[Message]) -> str:
    """LFM2's form, in which the calls come between the thinking and the text."""
    thought, end, text = content.rpartition(END_THINK)
    calls = ", ".join(map(_python_call, functions))
    return f"{thought}{end}{PYTHON_START}[{calls}]{PYTHON_END}{text}"


def write_list(content: str, functions: Sequence[Message]) -> str:
    """Granite 3's form."""
    return f"{content}{LIST_START}{json.dumps(list(functions), ensure_ascii=False)}"


def own_writer(template_source: str, added_tokens: Collection[str]) -> CallWriter:
    """How a model writes calls, if its template lists tools but leaves out `tool_calls`."""
    if PYTHON_START in added_tokens or "<|tool_list_start|>" in template_source:
        return write_python
    return write_list if LIST_START in template_source else write_tagged


def calls_as_text(message: Message, write: CallWriter = write_tagged) -> Message:
    """Moves a message's tool calls into its text."""
    content = message["content"]
    if functions := [call["function"] for call in message.get("tool_calls") or ()]:
        content = write("".join(part.get("text", "") for part in as_parts(content)), functions)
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


def _python_call(function: Message) -> str:
    arguments = function.get("arguments", {})
    if isinstance(arguments, dict):
        arguments = ", ".join(
            f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
            for name, value in arguments.items()
        )
    return f"{function['name']}({arguments})"
