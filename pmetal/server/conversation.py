"""Rewrites conversations that OpenAI's API allows but a chat template refuses or cuts short."""

from collections.abc import Iterator

from pmetal.errors import InputError
from pmetal.models.chat import Chat, PromptTooLong
from pmetal.records import Message
from pmetal.server.tool_formats import detect_format

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": _PARAMETERS},
}
_USER = {"role": "user", "content": "?"}


class ConversationAdapter:
    """Tries the template on short conversations, and rewrites only what it does not render."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._format = chat, detect_format(chat)
        systems = [{"role": "system", "content": f"TEST{n}"} for n in range(3)]
        answer = {"role": "assistant", "content": "!"}
        self._takes_later_system = self._shows(3, [*systems[:2], _USER, answer, systems[2], _USER])
        self._takes_calls = self._shows(1, _with_calls(1), [_TOOL])
        self._takes_parallel_calls = self._shows(2, _with_calls(2), [_TOOL])

    def adapt(self, messages: list[Message]) -> list[Message]:
        if not self._takes_later_system:
            messages = _merge_system(messages)
        if not self._takes_calls:
            return [self._calls_as_text(message) for message in messages]
        return messages if self._takes_parallel_calls else list(_one_call_each(messages))

    def _shows(
        self, count: int, messages: list[Message], tools: list[Message] | None = None
    ) -> bool:
        try:
            text = self._chat.render_messages(messages, tools).text
        except PromptTooLong:  # the template accepted the messages
            return True
        except InputError:
            return False
        return all(f"TEST{n}" in text for n in range(count))

    def _calls_as_text(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        content = self._format.write(message["content"], [call["function"] for call in calls])
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        return kept | {"content": content}


def _with_calls(count: int) -> list[Message]:
    functions = ({"name": f"TEST{n}", "arguments": {"a": f"TEST{n}"}} for n in range(count))
    calls = [{"id": f"{n:09}", "type": "function", "function": f} for n, f in enumerate(functions)]
    results = [{"role": "tool", "content": "!", "tool_call_id": call["id"]} for call in calls]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _merge_system(messages: list[Message]) -> list[Message]:
    """Joins all system messages into one at the start, which is where Qwen3.5 requires it."""
    systems = [message for message in messages if message["role"] == "system"]
    if not systems:
        return messages
    content = "\n\n".join(filter(None, (message["content"] for message in systems)))
    return [systems[0] | {"content": content}, *(m for m in messages if m["role"] != "system")]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Gives each call its own message, followed by its result, as Llama 3's template requires."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results = []
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        # A client may send the results in any order. Without distinct ids, its order is kept.
        places = {call["id"]: n for n, call in enumerate(calls)}
        matched = [places.get(result.get("tool_call_id")) for result in results]
        by_id = len(places) == len(calls) and None not in matched
        answers: list[list[Message]] = [[] for _ in calls]
        for n, result in enumerate(results):
            answers[places[result["tool_call_id"]] if by_id else min(n, len(calls) - 1)].append(
                result
            )
        for call, answer in zip(calls, answers, strict=True):
            yield message | {"tool_calls": [call]}
            yield from answer
            message = {"role": message["role"], "content": ""}
