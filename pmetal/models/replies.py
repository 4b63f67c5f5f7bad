"""Tokenises the assistant turns of a row, which supervised training teaches."""

import re

from pmetal.errors import InputError
from pmetal.models.chat import ASK_FOR_BOX, Chat
from pmetal.models.messages import as_parts, trimmed
from pmetal.models.prompt_checks import naming_row
from pmetal.models.thinking_marks import TAGS
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.records import Completion, Draw, Group, Message, Problem, Prompt, Turn

_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*(.*)", re.DOTALL)
_BARE_ANSWER = re.compile(r"(?!.*(?:\\boxed|####|<answer>|Answer:))(?!.*[.!?]$).{1,64}")
_PLACEHOLDER = "REPLY0"
_FIRST_DRAW = Draw(0, 0)


def taught_turns(problem: Problem) -> list[int]:
    """The positions of the turns to teach. The first message after the prompt is at 0.

    A chat's earlier turns have negative positions. As in OpenAI's fine-tuning format, a turn with
    `"weight": 0` is not taught.
    """
    earlier = problem.messages if problem.is_chat else []
    turns = enumerate([*earlier, *_continuation(problem)], -len(earlier))
    return [at for at, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]


def taught_group(chat: Chat, problem: Problem, draw: Draw = _FIRST_DRAW) -> Group:
    """The row as a group of one completion, which has a turn for each assistant message.

    Each turn's context is the prompt that the model would be given at that point of the chat.
    """
    has_prefill = problem.messages[-1]["role"] == "assistant"
    if not (positions := taught_turns(problem)):
        hint = ", or move the assistant's message there from the prompt" if has_prefill else ""
        raise InputError(f"{problem.origin} has no reply. Name it with --response-column{hint}.")
    prompt, history, rest = chat.render(problem), chat.conversation(problem), _continuation(problem)
    if not (chat.is_raw or has_prefill):
        rest = list(map(trimmed, rest))
    turns = []
    with naming_row(problem):
        for at in positions:
            messages = [*history, *rest][: len(history) + at + 1]
            *before, message = messages
            shown = sum(
                part == {"type": "image"} for m in before for part in as_parts(m["content"])
            )
            images = problem.images if at >= 0 else problem.images[:shown]
            context = chat.prompt(before, problem.tools, images) if at else prompt
            if len(images) < len(problem.images):
                ids = _ids_within(chat, prompt, context)
            else:
                ids = _reply_ids(chat, problem, context, before, message)
            turns.append(Turn(context.ids, ids, ()))
    return Group(problem, prompt, (Completion(tuple(turns), chat.decode(turns[-1].ids)),), draw)


def _continuation(problem: Problem) -> list[Message]:
    """The messages after the prompt. The last has the row's reply and thinking."""
    *turns, last = problem.continuation or ({"role": "assistant"},)
    if last["role"] != "assistant":
        return [*turns, last]
    reply = problem.reply or ("" if "tool_calls" in last else problem.gold)
    if reply is None:
        return turns
    return [*turns, last | {"content": reply, "thinking": problem.thinking}]


def _reply_ids(
    chat: Chat, problem: Problem, context: Prompt, before: list[Message], message: Message
) -> tuple[int, ...]:
    """The ids that the model should write after `context`, ending in a stop token."""
    continues = before[-1]["role"] == "assistant" and not problem.is_chat  # after a prefill
    opening, reply = _thinking_and_reply(chat, problem, context, message, continues)
    calls, template = message.get("tool_calls") or [], chat.template
    history = (before[: len(before) - continues], problem.tools) if calls else ([], [])
    parts, mark = chat.vocabulary.shield((opening, reply, calls, *history))
    opening, reply, calls, before, tools = parts
    if calls and template.write_calls:
        reply, calls = template.write_calls(reply, [call["function"] for call in calls]), []
    if template.marks is not TAGS and (context.opens_thinking or not continues):
        opening, reply = (
            template.marks.write(opening + reply, context.opens_thinking, bool(calls)),
            "",
        )
    stop = chat.stop_after(context, has_calls=bool(message.get("tool_calls")))
    if not calls:
        return (*chat.vocabulary.encode(opening + reply, mark), stop)

    calling = {"role": "assistant", "content": reply, "tool_calls": calls}
    text = opening + _as_the_template_writes(chat, before, calling, tools)
    ids = chat.vocabulary.encode(text.rstrip(), mark)
    if not (ended := _up_to_stop(chat, ids)):
        return (*ids, stop)
    return (*ended[:-1], stop) if ended[-1] == chat.stop_after(context) else ended


def _thinking_and_reply(
    chat: Chat, problem: Problem, context: Prompt, message: Message, continues: bool
) -> tuple[str, str]:
    """What follows `context`: any thinking block, or the rest of one, in tags; then the reply."""
    reply = "".join(part.get("text", "") for part in as_parts(message["content"]))
    is_closed = context.text.rstrip().endswith(END_THINK) or (
        chat.template.marks is not TAGS and not chat.settings.thinks
    )
    thinking = message.get("thinking") or message.get("reasoning_content")
    if not (context.opens_thinking or (chat.settings.thinks and not continues)):
        thinking = None
    if (written := _THOUGHT.fullmatch(reply)) and (thinking or is_closed or context.opens_thinking):
        thinking, reply = thinking or written[1], written[2]
    is_gold = reply == problem.gold and not message.get("tool_calls")
    if is_gold and ASK_FOR_BOX in context.text and _BARE_ANSWER.fullmatch(reply):
        reply = f"\\boxed{{{reply.strip('$')}}}"
    opening = " " if chat.is_transcript and not continues else ""
    if context.opens_thinking or (thinking and not is_closed):
        thought = _THOUGHT.sub(r"\1", str(thinking or "")).strip()
        opening += "" if context.opens_thinking else f"{THINK}\n"
        opening += f"{thought}\n{END_THINK}\n\n"
    return opening, reply


def _as_the_template_writes(
    chat: Chat, before: list[Message], message: Message, tools: list[Message]
) -> str:
    """The text of an assistant message with tool calls, whose syntax only the template knows."""
    whole = chat.apply_template([*before, message], tools, reply=False)
    plain = {"role": "assistant", "content": _PLACEHOLDER}
    # What precedes a plain reply includes any empty thinking block that the template inserts.
    header = chat.apply_template([*before, plain], tools, reply=False).rpartition(_PLACEHOLDER)[0]
    prompt = chat.apply_template(before, tools)
    for start in (header, prompt, prompt.removesuffix(chat.template.marks.empty)):
        if start and whole.startswith(start):
            return whole.removeprefix(start)
    raise InputError(
        "The chat template does not write a tool call as a continuation of the prompt before it, "
        "so the call cannot be taught. Give another template with --chat-template."
    )


def _ids_within(chat: Chat, prompt: Prompt, context: Prompt) -> tuple[int, ...]:
    """The ids of a turn that comes before an image, as the row's whole prompt has them.

    Images are placed by their positions in the whole prompt, so such a turn has to be part of it.
    """
    start = len(context.ids)
    if prompt.ids[:start] == context.ids and (ids := _up_to_stop(chat, prompt.ids[start:])):
        return ids
    raise InputError(
        "The chat template rewrites earlier turns, so a turn that comes before an image cannot be "
        'taught. Give that turn "weight": 0, or put the images in the first message.'
    )


def _up_to_stop(chat: Chat, ids: list[int] | tuple[int, ...]) -> tuple[int, ...]:
    """The ids up to and including the first stop token. Empty if there is none."""
    end = next((n + 1 for n, token in enumerate(ids) if token in chat.stop_ids), 0)
    return tuple(ids[:end])
