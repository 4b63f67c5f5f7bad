"""Tokenises tools' results, as the chat template writes them after a turn that made calls."""

import contextlib
from collections.abc import Sequence

from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Message, shared_length

_LANDMARK = "ARGUMENT0"


def result_ids(
    chat: Chat, tools: Sequence[Message], calls: Sequence[Message], results: Sequence[str]
) -> tuple[int, ...]:
    """The ids from the turn's stop token, which they leave out, to the start of the next turn.

    They are appended to the sampled ids. Rendering the whole conversation again could rewrite
    earlier turns, whose KV would be lost, and of which training would need a copy for each turn.
    """
    answers = [
        {"role": "tool", "name": c["function"]["name"], "tool_call_id": c["id"], "content": text}
        for c, text in zip(calls, results, strict=True)
    ]
    with contextlib.suppress(InputError):
        return _after(chat, tools, calls, answers)
    return _after(chat, tools, calls[:1], answers)  # some templates take one call in a turn


def _after(
    chat: Chat, tools: Sequence[Message], calls: Sequence[Message], answers: list[Message]
) -> tuple[int, ...]:
    """Renders a short conversation with and without the results, from the last call onwards."""
    hollow = [c | {"function": c["function"] | {"arguments": {"a": _LANDMARK}}} for c in calls]
    turn: Message = {"role": "assistant", "content": "", "tool_calls": hollow}
    opening = [{"role": "user", "content": "?"}, turn]
    (opening, answers), mark = chat.vocabulary.shield((opening, answers))
    without = chat.apply_template(opening, tools, reply=False).rstrip()
    whole = chat.apply_template([*opening, *answers], tools)
    endings = (text.split(_LANDMARK, without.count(_LANDMARK))[-1] for text in (without, whole))
    closing, ids = (chat.vocabulary.encode(ending, mark) for ending in endings)
    shared = shared_length(closing, ids)
    # The stop token may be the first that differs: with GLM's template, it opens the results.
    stops = (n + 1 for n, token in enumerate(ids[: shared + 1]) if token in chat.stop_ids)
    return tuple(ids[next(stops, shared) :])


def check_template(chat: Chat, tools: Sequence[Message]) -> None:
    """Refuses a template that would not show the policy what a tool returned."""
    function = {"name": tools[0]["function"]["name"], "arguments": {}}
    call = {"id": "call00000", "type": "function", "function": function}
    if "RESULT0" not in chat.decode(result_ids(chat, tools, [call], ["RESULT0"])):
        raise InputError(
            "The chat template leaves out a tool's result. Give another with --chat-template."
        )
