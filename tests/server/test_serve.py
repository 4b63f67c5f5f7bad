"""Tests `pmetal serve` with OpenAI's client and the real engine."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
from click.testing import CliRunner

from pmetal.cli.main import main
from pmetal.commands import serve
from pmetal.commands.inheriting import inherit
from pmetal.config.commands import ServeSettings
from pmetal.config.resolve import resolve
from pmetal.config.sections import PromptSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.chat import Chat
from pmetal.server.http_thread import bind
from tests.naive import finish, tiny_engine, tiny_policy
from tests.rollout.task_app.apps import HELLO
from tests.server.threads import while_serving
from tests.tiny import checkpoint

FOLDER = str(checkpoint("qwen2"))


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("PMETAL_API_KEY", raising=False)


@pytest.fixture(scope="module")
def served():
    settings = ServeSettings(model=FOLDER, port=0, api_key="k", max_requests=8)
    with (
        serve.serving(settings) as (url, async_engine),
        openai.OpenAI(base_url=url, api_key="k", max_retries=0) as client,
    ):
        yield client, async_engine


def ask(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **fields)


def test_a_greedy_reply_is_that_of_the_model_with_its_adapter(tmp_path):
    policy, chat = tiny_policy("qwen2"), Chat.load(checkpoint("qwen2"), PromptSettings())
    write_adapter(tmp_path, Adapter(policy.weights, policy.lora_scale), FOLDER, 2)
    request = Request(chat.render_messages(HELLO), 0, 12, SamplingParams(0))
    [expected] = finish(tiny_engine(policy, chat.stop_ids), [request])
    [base] = finish(tiny_engine(tiny_policy("qwen2", lora=False), chat.stop_ids), [request])
    assert chat.decode(base.ids) != chat.decode(expected.ids)

    with serve.serving(ServeSettings(model=FOLDER, adapter=tmp_path, port=0)) as (
        url,
        async_engine,
    ):
        client = openai.OpenAI(base_url=url, api_key="unused")
        reply = while_serving(async_engine, lambda: ask(client, temperature=0, max_tokens=12))
    assert reply.choices[0].message.content == chat.decode(expected.ids)
    assert reply.choices[0].finish_reason == expected.finish
    assert reply.usage.prompt_tokens == len(request.prompt.ids)
    assert reply.usage.completion_tokens == len(expected.ids)


def test_a_seed_repeats_whether_streamed_or_not_and_no_seed_differs(served):
    client, async_engine = served

    def work():
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(ask(client, seed=3, max_completion_tokens=40, **options))
        return chunks, [ask(client, max_tokens=40, **seed) for seed in ({"seed": 3}, {}, {})]

    (*chunks, last), (whole, *unseeded) = while_serving(async_engine, work)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert len(pieces) > 5 and "".join(pieces) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage == whole.usage and not last.choices
    assert unseeded[0].choices != unseeded[1].choices


def test_requests_share_forward_passes_and_keep_their_own_replies(served):
    client, async_engine = served

    def replies(at_once):
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda n: ask(client, seed=n, max_tokens=24).choices, range(8)))

    def serve_all_at_once():
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(replies, 8)
            while async_engine._inbox.qsize() < 8:
                time.sleep(0.01)
            return while_serving(async_engine, result.result)

    alone = while_serving(async_engine, lambda: replies(1))
    async_engine.wake()
    async_engine.work()
    passes_alone, _ = async_engine.engine.counts.passes, async_engine.engine.restart()
    assert serve_all_at_once() == alone
    assert async_engine.engine.counts.passes <= 26 < passes_alone / 3


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_sequence(served, monkeypatch, stream):
    client, async_engine = served
    monkeypatch.setattr(async_engine.engine, "_stop_ids", ())
    async_engine.engine.restart()

    def leave():
        if stream:
            with ask(client, stream=True) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(client, timeout=0.2)

    while_serving(async_engine, leave)
    while async_engine.engine.busy:
        async_engine.work()
    assert 0 < async_engine.engine.counts.tokens < 2000  # of 4096


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_that_fills_the_context_ends_for_length(served, monkeypatch, stream):
    client, async_engine = served
    usage = while_serving(async_engine, lambda: ask(client, max_tokens=1)).usage
    scheduler = async_engine.engine.scheduler
    budget = replace(scheduler.budget, max_model_len=usage.prompt_tokens + 3)
    monkeypatch.setattr(scheduler, "budget", budget)

    def work():
        if not stream:
            return (reply := ask(client, seed=3)), reply
        return list(ask(client, seed=3, stream=True, stream_options={"include_usage": True}))[-2:]

    end, counted = while_serving(async_engine, work)
    assert (end.choices[0].finish_reason, counted.usage.completion_tokens) == ("length", 3)


@pytest.mark.parametrize(
    "fields", [{"top_k": 2**31 - 1}, {"seed": -(10**400)}, {"temperature": 100, "top_p": 1e-5}]
)
def test_extreme_sampling_values_do_not_stop_the_engine(served, fields):
    client, async_engine = served
    assert while_serving(async_engine, lambda: ask(client, max_tokens=2, extra_body=fields)).choices


def test_the_next_turn_reads_only_what_is_new(served):
    client, async_engine = served
    long = [{"role": "user", "content": "word " * 60}]
    first = while_serving(async_engine, lambda: ask(client, long, max_tokens=2))
    before = async_engine.engine.counts.positions
    more = [*long, {"role": "assistant", "content": "Yes"}, *HELLO]
    while_serving(async_engine, lambda: ask(client, more, max_tokens=2))
    assert async_engine.engine.counts.positions - before < 50 < 300 < first.usage.prompt_tokens


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "mac.example"])
def test_any_address_but_loopback_needs_a_key(monkeypatch, host):
    monkeypatch.setattr(serve, "bind", lambda *_: pytest.fail("it would have listened"))
    result = CliRunner().invoke(main, ["serve", "-m", FOLDER, "--host", host])
    assert result.exit_code == 2 and "PMETAL_API_KEY" in result.stderr


def test_a_taken_port_is_refused_before_the_model_is_looked_for():
    with bind("127.0.0.1", 0, "") as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(main, ["serve", "-m", "/no/model", "--port", port])
    assert result.exit_code == 2 and "--port" in result.stderr


@pytest.mark.parametrize("command", [["serve"], ["grpo", "--task-url", "http://127.0.0.1:1"]])
def test_a_missing_extra_is_named(monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    result = CliRunner().invoke(main, [*command, "-m", FOLDER])
    assert result.exit_code == 2 and "'.[serve]'" in result.stderr


def test_a_run_is_served_as_it_was_loaded_and_prompted(tmp_path):
    saved = 'model = "m"\ntrain_mode = "qlora"\nsystem_prompt = "S"\nmax_seq_len = 9\nvlm = false'
    (tmp_path / "config.toml").write_text(saved)
    settings = resolve(ServeSettings, {"adapter": tmp_path}, inherit=inherit)
    assert (settings.model, settings.quantise, settings.system_prompt) == ("m", True, "S")
    assert settings.max_seq_len == 8192


def test_the_command_prints_its_address_takes_a_key_from_the_environment_and_stops(monkeypatch):
    monkeypatch.setenv("PMETAL_API_KEY", "from-outside")
    command = [sys.executable, "-m", "pmetal", "serve", "-m", FOLDER, "--port", "0", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & ignores it
    ) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            client = openai.OpenAI(base_url=url, api_key="from-outside")
            assert [model.id for model in client.models.list()] == [FOLDER]
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            with ask(client, stream=True) as chunks:
                next(chunks)
                server.send_signal(signal.SIGINT)
                assert server.wait(10) == 130
            assert b"Traceback" not in server.stderr.read()
        finally:
            server.kill()
