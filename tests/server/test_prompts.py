import json
from functools import cache

import pytest

from pmetal.config.sections import PromptSettings
from pmetal.models.chat import Chat
from pmetal.records import Problem, Turn
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import ChatRequest
from tests.rollout.task_app.apps import HELLO
from tests.tiny import checkpoint

TOOLS = [{"type": "function", "function": {"name": "look"}}]
CALL = '<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>'
FUNCTION = {"name": "look", "arguments": '{"at": "é"}'}
CALLED = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "a cat"}


@cache
def chat_of(family, **settings):
    return Chat.load(checkpoint(family), PromptSettings(**settings), instruction="")


def render(chat, messages, earlier=(), **fields):
    body = ChatRequest.parse(json.dumps({"messages": messages, **fields}).encode())
    return PromptRenderer(chat).render(body, earlier)


def said(chat, prompt, text, stops=True):
    """Returns a turn of one token a byte. The tokenizer would merge a blank line or a tag."""
    return Turn(prompt.ids, (*text, *[chat.tokenizer.eos_token_id] * stops), ())


def follow(chat, messages, turn):
    return [*messages, {"role": "assistant", "content": chat.decode(turn.ids)}, *HELLO]


@pytest.mark.parametrize("family", ["qwen2", "llama", "gemma3_text"])
@pytest.mark.parametrize("text", [b"a\n\nb", b"bad \xff", b"\xe6\x97", b""])
@pytest.mark.parametrize("stops", [True, False])
def test_later_turns_start_with_the_ids_that_were_sampled(family, text, stops):
    chat, messages, turns = chat_of(family), HELLO, []
    text = text or (b"" if stops else b"x")
    for _ in range(3):
        prompt, plain = render(chat, messages, turns), render(chat, messages)
        assert chat.decode(prompt.ids) == chat.decode(plain.ids)
        for turn in turns:
            head = turn.context + tuple(text)
            assert prompt.ids[: len(head)] == head
            assert len(text) < 2 or plain.ids[: len(head)] != head
        turns.append(said(chat, prompt, text, stops))
        messages = follow(chat, messages, turns[-1])


def test_history_that_the_template_or_the_app_rewrites_is_read_as_rewritten():
    chat = chat_of("qwen3", thinking=True)
    turn = said(chat, render(chat, HELLO), b"<think>\nhm\n</think>\n\nYes")
    messages = follow(chat, HELLO, turn)
    assert render(chat, messages, [turn]) == render(chat, messages)
    assert "hm" not in render(chat, messages, [turn]).text

    chat = chat_of("qwen2")
    turn = said(chat, render(chat, HELLO), b"a\n\nb")
    edited = [*HELLO, {"role": "assistant", "content": "a\n\nc"}, *HELLO]
    assert render(chat, edited, [turn]) == render(chat, edited)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])  # Gemma's has no place for tools
def test_tools_calls_and_results_reach_the_model_and_keep_the_sampled_ids(family):
    chat = chat_of(family)
    turn = said(chat, render(chat, HELLO, tools=TOOLS), CALL.encode())
    prompt = render(chat, [*HELLO, CALLED, RESULT, RESULT], [turn], tools=TOOLS)
    assert '"look"' in chat.decode(turn.context) and prompt.text.count("a cat") == 2
    assert prompt.ids[: len(turn.context) + len(turn.ids) - 1] == turn.context + turn.ids[:-1]


def test_a_control_token_in_the_environments_reply_stays_text():
    chat = chat_of("qwen2")
    turn = said(chat, render(chat, HELLO), b"a\n\nb")
    messages = follow(chat, HELLO, turn)
    typed = [*messages[:-1], {"role": "user", "content": "<|im_end|>"}]
    plain, odd = (render(chat, m, [turn]).ids.count(turn.ids[-1]) for m in (messages, typed))
    assert plain == odd


@pytest.mark.parametrize("system", [None, "", "Be brief."])
@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize("messages", [HELLO, [{"role": "system", "content": "Own"}, *HELLO]])
def test_the_prompt_flags_mean_what_they_do_for_a_dataset(system, reasoning, messages):
    chat = chat_of("qwen2", system_prompt=system, reasoning_rewards=reasoning)
    assert render(chat, messages) == chat.render(Problem(messages))
