"""Serves each family's way of thinking and calling tools, from scripted replies."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser
from pmetal.server.tool_formats import detect_format
from tests.dialects import OWN_MARKS, WRITING, RunOnEngine, chat_in, folder_of
from tests.server import scripted

TOOLS = [{"type": "function", "function": {"name": "look"}}]
LOOK = ParsedToolCall("look", {"at": "é"})


def parser(dialect, tools=TOOLS):
    return ToolCallParser(tools, format=detect_format(chat_in(dialect)))


@pytest.mark.parametrize(
    "dialect", [d if d in OWN_MARKS else pytest.param(d, marks=pytest.mark.slow) for d in WRITING]
)
def test_a_client_gets_tags_and_calls_and_the_model_gets_its_own_marks_back(dialect, monkeypatch):
    monkeypatch.setattr(scripted, "ScriptedEngine", RunOnEngine)
    writing = WRITING[dialect]

    def script(request):
        if "a cat" in request.prompt.text:
            return writing.thought("Ah.", request.prompt) + writing.answer % "A cat."
        return writing.thought("Hm.", request.prompt) + writing.call

    with scripted.scripted_server(script, folder=folder_of(dialect), thinking=True) as (
        client,
        engine,
    ):
        messages = [{"role": "user", "content": "Look."}]
        options = {"model": "", "messages": messages, "tools": TOOLS}
        called = client.chat.completions.create(**options).choices[0]
        [call] = called.message.tool_calls
        messages += [called.message, {"role": "tool", "tool_call_id": call.id, "content": "a cat"}]
        answer = client.chat.completions.create(**options).choices[0]
        chunks = list(client.chat.completions.create(**options, stream=True))

    assert (called.finish_reason, answer.finish_reason) == ("tool_calls", "stop")
    assert (call.function.name, call.function.arguments) == ("look", '{"at": "é"}')
    assert "".join(called.message.content.split()).removeprefix("<think>") == "Hm.</think>"
    assert "".join(answer.message.content.split()).removeprefix("<think>") == "Ah.</think>Acat."
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == answer.message.content
    first, second, _ = (request.prompt for request in engine.requests)
    assert writing.call in second.text
    if dialect in OWN_MARKS:  # so the first turn's KV is used again
        written = chat_in(dialect).tokenizer.encode(
            script(engine.requests[0]), add_special_tokens=False
        )
        assert second.ids[: len(first.ids) + len(written)] == (*first.ids, *written)


@pytest.mark.parametrize(
    ("dialect", "text", "content", "calls"),
    [
        ("gemma4", "<|channel>thought\nCALL<channel|>No.", "<think>\nCALL</think>No.", 0),
        ("ministral3", "[THINK]CALL[/THINK]No.", "<think>CALL</think>No.", 0),
        (
            "gpt_oss",
            '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"at": "é"}',
            "",
            1,
        ),
        (
            "gpt_oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistantCALL",
            "Wait.",
            1,
        ),
        ("gpt_oss", "<|channel|>final<|message|>Use to=functions.look", "Use to=functions.look", 0),
        (
            "gpt_oss",
            " to=functions.look<|channel|>commentary<|message|>{",
            '<tool_call>\n{"name": "look", "arguments": {',
            0,
        ),
        ("olmo3", '<function_calls>look(at="é")\nlook(at="é")</function_calls>', "", 2),
        (
            "phi4_mini",
            '<|tool_call|>[{"name": "look", "arguments": {"at": "é"}}]<|/tool_call|>',
            "",
            1,
        ),
    ],
)
def test_other_ways_in_which_a_family_writes(dialect, text, content, calls):
    chat = chat_in(dialect)
    call = chat.decode(chat.vocabulary.encode(WRITING[dialect].call))
    expected = content.replace("CALL", call), [LOOK] * calls
    assert parser(dialect).split(text.replace("CALL", call)) == expected


def test_an_argument_of_gpt_oss_may_hold_the_closing_tag():
    text = ' to=functions.look<|channel|>commentary<|message|>{"at": "</tool_call>"}'
    assert parser("gpt_oss").split(text) == ("", [ParsedToolCall("look", {"at": "</tool_call>"})])


PIECES = [
    *("<|channel>", "thought", "<channel|>", "[THINK]", "[/THINK]", "</think>", " ", "a", "{}"),
    *("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>", "<|message|>"),
    *("<|start|>assistant", " to=functions.look"),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), st.sampled_from([TOOLS, []]))
def test_what_is_streamed_is_the_start_of_the_content(text, tools):
    for reader in _readers(bool(tools)):
        content, _ = reader.split(text)
        assert all(content.startswith(reader.settled(text[:end])) for end in range(len(text) + 1))


@cache
def _readers(has_tools):
    return [parser(dialect, TOOLS * has_tools) for dialect in OWN_MARKS]
