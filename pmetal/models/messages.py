"""Small operations on chat messages, whose content is a text or a list of parts."""

from pmetal.records import Message


def as_parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(first: str | list[Message], second: str | list[Message]) -> str | list[Message]:
    """Joins the contents of two messages, with a blank line between them."""
    if not first or not second:
        return first or second
    if isinstance(first, str):
        return (
            f"{first}\n\n{second}" if isinstance(second, str) else as_parts(f"{first}\n\n") + second
        )
    return first + as_parts("\n\n") + as_parts(second)


def trimmed(message: Message) -> Message:
    """The message without white space at the ends of its text."""
    content = message.get("content")
    return message | {"content": content.strip()} if isinstance(content, str) else message


def add_to_system(messages: list[Message], text: str) -> list[Message]:
    """Appends `text` to the system message, which is created if there is none."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": joined(first["content"], text)}, *rest]


def fold_system(messages: list[Message]) -> list[Message]:
    """Moves the system message into the first user message."""
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """The conversation, and the start of the assistant's reply if it ends in one."""
    last = messages[-1]
    if last["role"] != "assistant" or last.get("tool_calls") or isinstance(last["content"], list):
        return messages, ""
    return messages[:-1], last["content"]
