"""Tests the chat protocol against an engine whose replies are scripted."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmetal.engine.sequence import SamplingParams
from pmetal.server.streaming import StreamedText
from pmetal.server.tool_calls import ToolCallParser
from tests.rollout.task_app.apps import HELLO
from tests.server.scripted import scripted_server

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"a": 1}}'
XML = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def server():
    said = {"text": "Hello"}
    limits = {"max_seq_len": 400, "max_completion_length": 300, "temperature": 0.7}
    with scripted_server(lambda _: said["text"], **limits) as (client, engine):
        yield client, engine, said


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=str(server[0].base_url)) as http:
        yield http


def both_ways(server, text, **fields):
    """Returns the reply's choice, after checking that the streamed reply is the same."""
    client, _, said = server
    said["text"] = text
    fields |= {"model": "tiny", "messages": HELLO, "seed": 0}
    whole = client.chat.completions.create(**fields).choices[0]
    chunks = [c.choices[0] for c in client.chat.completions.create(**fields, stream=True)]
    assert "".join(c.delta.content or "" for c in chunks) == (whole.message.content or "")
    assert chunks[0].delta.role == "assistant" and chunks[-1].finish_reason == whole.finish_reason
    calls = [call.model_dump(exclude="index") for c in chunks for call in c.delta.tool_calls or ()]
    assert [call["function"] for call in calls] == [
        call.function.model_dump() for call in whole.message.tool_calls or ()
    ]
    return whole


@pytest.mark.parametrize(
    ("text", "fields", "content", "reason"),
    [
        ("né 日本 🙂", {}, "né 日本 🙂", "stop"),
        ("one END two", {"stop": "END"}, "one ", "stop"),
        ("EN ENEND", {"stop": ["", "END", "x"]}, "EN EN", "stop"),
        ("ends in EN", {"stop": "END"}, "ends in EN", "stop"),
        ("a日本b", {"stop": "本"}, "a日", "stop"),
        ("abcdef", {"max_tokens": 3}, "abc", "length"),
        ("abc", {"max_tokens": 3, "stop": "c"}, "ab", "stop"),
        ("", {}, "", "stop"),
    ],
)
def test_text_and_why_it_ended(server, text, fields, content, reason):
    choice = both_ways(server, text, **fields)
    assert (choice.message.content, choice.finish_reason) == (content, reason)


@given(st.text("abé🙂", max_size=12), st.lists(st.text("abé🙂", min_size=1, max_size=3)))
def test_settled_text_is_whole_characters_and_is_never_taken_back(text, stops):
    growing, seen = StreamedText(lambda ids: bytes(ids).decode(errors="replace"), stops), []
    for byte in text.encode():
        if not growing.is_stopped:
            growing.add(byte)
            seen.append(growing.settled)
    beginnings = (text[:end] for end in range(len(text) + 1))
    read = next((part for part in beginnings if any(stop in part for stop in stops)), text)
    expected = read[: min((read.find(stop) for stop in stops if stop in read), default=None)]
    assert growing.finish() == expected
    assert all(expected.startswith(part) for part in seen)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, None, 1),
        (f"Let me see.\n{CALL}\n{CALL}", "Let me see.", 2),
        (XML, None, 1),
        (BARE, None, 1),
        (f"<|python_tag|>{BARE}; {BARE}", None, 2),
        (f"<think>{CALL}</think>\n\n{CALL}", f"<think>{CALL}</think>", 1),
        ('{"name": "Ada"}', ..., 0),
        ("<tool_call>\n{oops\n</tool_call> ", ..., 0),
        ('<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', ..., 0),
    ],
)
def test_tool_calls(server, text, content, calls):
    choice = both_ways(server, text, tools=TOOLS)
    found = choice.message.tool_calls or []
    assert [(c.function.name, c.function.arguments) for c in found] == [("f", '{"a": 1}')] * calls
    assert len({call.id for call in found}) == calls
    assert choice.message.content == (text if content is ... else content)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    "fields", [{"tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "none"}]
)
def test_with_no_tools_on_offer_a_call_is_text(server, fields):
    assert both_ways(server, CALL, **fields).message.content == CALL


@given(
    st.lists(st.sampled_from([CALL, BARE, "<think>", "</think>", " ", "a", "<", "{"]), max_size=5),
    st.booleans(),
)
def test_streamed_content_never_runs_into_a_call(pieces, opens_thinking):
    reader, text = ToolCallParser(TOOLS, opens_thinking), "".join(pieces)
    content, _ = reader.split(text)
    assert all(content.startswith(reader.settled(text[:end])) for end in range(len(text) + 1))


def test_with_a_seed_call_ids_repeat_for_a_request_and_differ_between_turns(server):
    client, _, said = server
    said["text"] = f"{CALL}\n{CALL}"

    def ask(messages):
        reply = client.chat.completions.create(model="", messages=messages, tools=TOOLS, seed=0)
        return [call.id for call in reply.choices[0].message.tool_calls]

    first, later = ask(HELLO), ask([*HELLO, {"role": "assistant", "content": "?"}, *HELLO])
    assert first == ask(HELLO) and len({*first, *later}) == 4
    assert all(len(call_id) == 9 and call_id.isalnum() for call_id in first)


def test_a_request_overrides_the_sampling_flags_up_to_the_length_limit(server):
    _, engine, _ = server
    both_ways(server, "", max_tokens=10**9)
    assert (engine.requests[-1].sampling, engine.requests[-1].max_tokens) == (
        SamplingParams(0.7),
        300,
    )
    both_ways(server, "", temperature=1.5, top_p=0.5, extra_body={"top_k": 4})
    assert engine.requests[-1].sampling == SamplingParams(1.5, 4, 0.5)
    both_ways(server, "", extra_body={"min_p": 0.1})
    assert engine.requests[-1].sampling == SamplingParams(0.7, min_p=0.1)
    both_ways(server, "", temperature=1e-300)
    assert engine.requests[-1].sampling == SamplingParams(0)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b"{", 400, None),
        (b"[" * 100_000, 400, None),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, None),
        (b" " * 2**21, 413, None),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 400}], "stream": True}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"a": 1}]}]}, 400, "messages.0.content"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 2}, 400, "n"),
        ({"tools": [{"function": 3}]}, 400, "tools"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_errors_in_openais_form(http, body, status, param):
    content = json.dumps({"messages": HELLO} | body) if isinstance(body, dict) else body
    response = http.post("chat/completions", content=content)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert error["type"] == "invalid_request_error" and error["message"] and error["code"]


@pytest.mark.parametrize(("parallel", "calls"), [(False, 1), (True, 2)])
def test_parallel_calls_can_be_forbidden(server, parallel, calls):
    choice = both_ways(server, f"{CALL}\n{CALL}", tools=TOOLS, parallel_tool_calls=parallel)
    assert len(choice.message.tool_calls) == calls and not choice.message.content


@pytest.mark.parametrize("flags", [{}, {"reasoning_rewards": True}])
def test_a_request_sets_its_own_thinking_mode(flags):
    with scripted_server(lambda _: "ok", "qwen3", **flags) as (client, engine):
        for options in ({"enable_thinking": True}, {"enable_thinking": False}, {}):
            body = {"chat_template_kwargs": options}
            client.chat.completions.create(model="", messages=HELLO, extra_body=body)
    on, off, usual = (request.prompt.text for request in engine.requests)
    assert on.endswith("assistant\n") and off.endswith("</think>\n\n")
    assert usual == (on if flags else off) and "reason" not in off


@pytest.mark.parametrize(
    "fields",
    [
        *({"min_p": value} for value in (-1, 5, "much", [], float("nan"))),
        {"parallel_tool_calls": "auto"},
        {"chat_template_kwargs": "none"},
        {"chat_template_kwargs": {"enable_thinking": "low", "messages": []}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "text": "Hi"}]}]},
    ],
    ids=str,
)
def test_odd_values_that_other_servers_take_are_ignored(server, http, fields):
    response = http.post("chat/completions", content=json.dumps({"messages": HELLO} | fields))
    assert response.status_code == 200 and server[1].requests[-1].sampling == SamplingParams(0.7)


def test_models_and_unknown_paths(server, http):
    assert server[0].models.retrieve("tiny").id == "tiny"
    assert http.get("models/other").json()["error"]["code"] == "model_not_found"
    assert http.get("embeddings").json()["error"]["code"] == "not_found"


@pytest.mark.parametrize("header", [{"Origin": "https://site.example"}, {"Host": "site.example"}])
def test_with_no_key_another_sites_page_is_refused(http, header):
    assert http.get("models", headers=header).status_code == 403
    assert http.get("models", headers={"Origin": "http://localhost:3000"}).status_code == 200


def test_a_full_queue_answers_429_and_then_empties():
    has_begun, may_go = threading.Event(), threading.Event()

    def held(request):
        has_begun.set()
        may_go.wait(10)
        return "ok"

    with scripted_server(held, max_requests=1) as (client, _), ThreadPoolExecutor(1) as pool:

        def ask():
            return client.chat.completions.create(model="", messages=HELLO).choices[0].message

        first = pool.submit(ask)
        has_begun.wait(10)
        with pytest.raises(openai.RateLimitError):
            ask()
        may_go.set()
        assert first.result().content == ask().content == "ok"
