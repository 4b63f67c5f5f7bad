"""Tests that a large, broken or slow request harms neither the server nor other requests."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pmetal.models.template import Template
from pmetal.models.vocabulary import Vocabulary
from tests.rollout.task_app.apps import HELLO
from tests.server.scripted import scripted_server


@pytest.fixture(scope="module")
def http():
    with (
        scripted_server(lambda _: "ok") as (client, _),
        httpx.Client(base_url=str(client.base_url), timeout=20) as http,
    ):
        yield http


def post(http, messages=HELLO, **fields):
    return http.post("chat/completions", content=json.dumps({"messages": messages, **fields}))


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def called(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}


def offered(depth):
    return {"tools": [{"function": {"name": "f", "parameters": json.loads(nested(depth))}}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        pytest.param(called(nested(900)), "nested", id="deep arguments"),
        pytest.param(called(nested(50_000)), "nested", id="deeper arguments"),
        pytest.param(called(json.loads(nested(150))), "nested", id="deep argument object"),
        pytest.param(called('{"a": "\\ud800"}'), "surrogate", id="surrogate in arguments"),
        pytest.param(called('{"a": NaN}'), "NaN", id="NaN in arguments"),
        pytest.param(offered(150), "nested", id="deep schema"),
        pytest.param(offered(500), "recursion", id="deeper schema"),
        pytest.param({"messages": HELLO * 10_000}, "10000 messages", id="many messages"),
        pytest.param({"messages": [0] * 400_000}, "messages.0", id="many bad messages"),
        pytest.param({"stop": [0] * 400_000}, "at most 16", id="many stops"),
        pytest.param({"top_k": 10**30}, "top_k", id="huge top_k"),
    ],
)
def test_an_outsized_request_is_a_400_that_names_the_cause(http, fields, words):
    response = post(http, **fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [called(nested(90)), called("not JSON"), offered(90)],
    ids=["arguments", "text", "schema"],
)
def test_deep_json_within_the_limit_is_accepted(http, fields):
    assert post(http, **fields).status_code == 200


def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(http, monkeypatch):
    sizes, call = [], Vocabulary._call

    def counted(self, texts, **options):
        sizes.extend(map(len, texts))
        return call(self, texts, **options)

    monkeypatch.setattr(Vocabulary, "_call", counted)
    error = post(http, [{"role": "user", "content": "word " * 300_000}]).json()["error"]
    assert error["code"] == "context_length_exceeded" and sum(sizes) < 300_000


def test_slow_templates_do_not_hold_up_another_request(http, monkeypatch):
    begun, may_end, render = threading.Semaphore(0), threading.Event(), Template.render

    def slow(self, messages, *arguments, **options):
        if messages[-1]["content"] == "slow":
            begun.release()
            may_end.wait(10)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", slow)
    with ThreadPoolExecutor(8) as pool:
        held = [pool.submit(post, http, [{"role": "user", "content": "slow"}]) for _ in range(8)]
        try:
            assert all(begun.acquire(timeout=5) for _ in held)
            assert post(http).status_code == 200 and not any(h.done() for h in held)
        finally:
            may_end.set()
        assert [h.result().status_code for h in held] == [200] * 8


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 1000\r\n\r\n{",
        b"Transfer-Encoding: chunked\r\n\r\n10\r\n{",
        b"Transfer-Encoding: chunked\r\n\r\nnot a size\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 20\r\n\r\n" + b"x" * 20,
        b"Not a header\r\n\r\n",
    ],
)
def test_a_hang_up_or_broken_http_logs_no_traceback(http, caplog, rest):
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=5) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n" + rest)
        client.shutdown(socket.SHUT_WR)
        assert b" 500 " not in client.recv(100)
    assert post(http).status_code == 200
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
