"""Tests `pmetal chat`: on the real engine, and on a scripted one where the text matters."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from pmetal.cli import chat as command_line
from pmetal.cli.main import main
from pmetal.commands.chat import session
from pmetal.commands.inheriting import inherit
from pmetal.config.commands import ChatSettings, GrpoSettings
from pmetal.config.resolve import resolve, to_plain
from pmetal.config.sections import PromptSettings
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.errors import InputError
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.chat import Chat
from pmetal.models.record import record_of, write_record
from pmetal.records import Problem
from tests import tiny_vision
from tests.cli.commands import invoke, result_of
from tests.emulator import as_gpu
from tests.naive import finish, tiny_engine, tiny_policy
from tests.server.scripted import ScriptedEngine
from tests.tiny import checkpoint

MODEL = str(checkpoint("qwen2"))
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
TOOLS = '''import time
def add(a: int):
    """Adds one.

    Args:
        a: A number.
    """
    time.sleep(600 * (a == 0))
    return a + 1
class Counter:
    def reset(self, **row):
        self.n = 0
        return " Count."
    def add(self, a: int):
        """Adds to the count.

        Args:
            a: A number.
        """
        self.n += a
        return self.n
'''


def saved_run(folder, instruction="Name it.", **given):
    policy = tiny_policy("qwen2")
    write_adapter(folder, Adapter(policy.weights, policy.lora_scale), MODEL, 2)
    settings = to_plain(resolve(GrpoSettings, {"model": MODEL, "dataset": "d"} | given))
    write_record(folder, record_of(settings, instruction=instruction))
    return folder


def chatting(**given):
    return session.chatting(resolve(ChatSettings, given, None, inherit))


def ask(chat, text, show=lambda _: None):
    return [reply.text("answer") for reply in chat.ask(text, show)]


@pytest.fixture
def script(monkeypatch):
    """The model writes the texts in `replies`, in turn. `prompts` gets what it was shown."""
    replies, prompts = [], []

    def build(policy, chat, settings, budget, context):
        def write(request):
            prompts.append(chat.tokenizer.decode(request.prompt.ids))
            return replies.pop(0)

        engine = ScriptedEngine(chat, write)
        engine.scheduler.budget = type(budget)(max_model_len=context)
        return engine

    monkeypatch.setattr(session, "build_engine", build)
    return replies, prompts


def test_a_reply_is_the_adapters_under_the_prompt_that_it_was_trained_with(tmp_path):
    run = saved_run(tmp_path, system_prompt="Be brief.", max_completion_length=2)
    chat = Chat.load(
        checkpoint("qwen2"), PromptSettings(system_prompt="Be brief."), instruction="Name it."
    )
    request = Request(chat.render(Problem("Hi")), 0, 12, SamplingParams(0))
    [expected] = finish(tiny_engine(tiny_policy("qwen2"), chat.stop_ids), [request])
    flags = ("--temperature", 0, "--max-completion-length", 12)
    result = result_of("chat", run, "-p", " Hi\n", *flags)
    assert result["reply"] == chat.decode(expected.ids).strip() != ""
    assert "--max-completion-length" in result["cut_short"]


def test_a_runs_settings_are_taken_but_not_its_short_limits(tmp_path):
    given = {"train_mode": "qlora", "thinking": True, "max_completion_length": 2}
    run = saved_run(tmp_path, max_seq_len=9000, **given)
    s = resolve(ChatSettings, {"adapter": run}, None, inherit)
    assert (s.quantise, s.thinks, s.max_completion_length, s.max_seq_len) == (1, 1, 4096, 9000)


@pytest.mark.parametrize("at_once", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_each_side_of_a_comparison_replies_as_it_would_alone(tmp_path, at_once):
    run = saved_run(tmp_path, instruction="")

    def talk(**given):
        with chatting(max_completion_length=8, **given) as chat:
            chat._at_once = at_once
            return [ask(chat, text) for text in ("word " * 20, "More")]

    both = talk(adapter=run, compare=True)
    assert both == [a + b for a, b in zip(talk(model=MODEL), talk(adapter=run), strict=True)]
    assert all(base != adapter for base, adapter in both)


@pytest.mark.slow
def test_a_comparison_with_a_macs_compiled_pass_is_the_same(tmp_path):
    def talk():
        with chatting(adapter=saved_run(tmp_path, ""), compare=True, **limits) as chat:
            return [ask(chat, text) for text in ("Hi", "More")]

    limits = {"max_completion_length": 3, "max_seq_len": 200, "max_memory": 2}
    expected = talk()
    with as_gpu() as launches:
        assert talk() == expected and launches["attention"] and launches["lora"]


def test_a_later_turn_prefills_only_what_is_new_and_a_new_conversation_forgets():
    with chatting(model=MODEL, max_completion_length=40) as chat:
        [side] = chat.sides.values()
        counts = side.engine.engine.counts
        ask(chat, "word " * 60)
        before, tokens = counts.positions, counts.tokens
        ask(chat, "More")
        assert counts.positions - before - (counts.tokens - tokens) < 30
        assert len(side.history) == 4
        chat.restart()
        ask(chat, "Hi")
        assert len(side.history) == 2


def test_ctrl_c_stops_the_reply_and_keeps_the_chat():
    def interrupt(replies):
        if len(replies[0].text("answer")) > 3:
            signal.raise_signal(signal.SIGINT)

    with chatting(model=MODEL, temperature=0, max_completion_length=2000) as chat:
        [side] = chat.sides.values()
        [stopped] = chat.ask("Hi", interrupt)
        assert stopped.cut_short == "Stopped." and chat.was_interrupted
        assert not side.engine.engine.busy and side.engine.engine.counts.tokens < 500
        assert side.history[-1]["content"].strip() == stopped.text("answer") != ""
        assert ask(chat, "Go on", interrupt) != [""] and len(side.history) == 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("family", "thought"),
    [
        ("qwen3", "<think>\na <b\n</think>\n\n"),
        ("qwen3_5", "a <b\n</think>\n\n"),
        ("gemma4_text", "<|channel>thought\na <b\n<channel|>"),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>a <b<|end|>"
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_a_pipe_gets_only_the_answer_and_thinking_is_dimmed(script, family, thought):
    script[0].append(thought + "Yes <th \x1b[2J\x07 é")
    arguments = ["chat", str(checkpoint(family)), "--thinking"]
    result = CliRunner().invoke(main, arguments, input="\ufeffOne\ntwo\n", color=True)
    assert result.stdout == "Yes <th \\x1b[2J\\x07 é\n" and "One\ntwo<" in script[1][0]
    assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", result.stderr, re.DOTALL)) == "a <b\n"


def test_piped_text_comes_before_the_prompt(script):
    script[0].append("Yes")
    CliRunner().invoke(main, ["chat", MODEL, "-p", "Sum up."], input="One\ntwo\n")
    assert "\nOne\ntwo\n\nSum up.<" in script[1][0]


def test_a_pipe_that_stays_silent_does_not_hold_up_a_prompt(monkeypatch, capsys):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w"):
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(command_line, "_PIPE_SECONDS", 0.01)
        assert command_line._only_message(ChatSettings(model=MODEL, prompt="Hi"), False) == "Hi"
    assert "only --prompt is sent" in capsys.readouterr().err


def test_columns_keep_the_models_text_as_text(script, tmp_path):
    script[0].extend(["[bold]a[/] :cat:\n\x1b]0;x\x07", "日本 " * 12])
    lines = invoke("chat", saved_run(tmp_path), "--compare", "-p", "Hi").stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["base", "adapter"],
        ["[bold]a[/]", ":cat:"],
        ["\\x1b]0;x\\x07", "日本"],
    ]
    assert (
        len({line.index(word) for line, word in zip(lines, ["adapter", *"日日"], strict=True)}) == 1
    )


def test_a_full_context_is_explained_and_loses_nothing(script):
    script[0].extend(["x" * 200, "ok"])
    with chatting(model=str(checkpoint("qwen2", max_position_embeddings=100))) as chat:
        with pytest.raises(InputError, match=r"context of 100 tokens\. Shorten it"):
            ask(chat, "word " * 30)
        assert "filled the model's context of 100" in chat.ask("Hi", lambda _: None)[0].cut_short
        with pytest.raises(InputError, match=r"context of 100 tokens\. Type /new"):
            ask(chat, "More")
        assert len(chat.sides["model"].history) == 2
        chat.restart()
        assert ask(chat, "More") == ["ok"]


@pytest.mark.slow
def test_an_image_is_shown_as_in_training_and_stays_in_the_conversation(tmp_path):
    folder, paths = tiny_vision.checkpoint("idefics3"), [tmp_path / "a.png", tmp_path / "b.png"]
    for seed, path in enumerate(paths):
        path.write_bytes(tiny_vision.picture((40, 60), seed))
    trained = tiny_vision.model_files("idefics3").chat.render(Problem("What?", images=(paths[0],)))
    with chatting(model=str(folder), image=paths[:1], max_completion_length=2) as chat:
        [side] = chat.sides.values()
        ask(chat, "What?")
        paths[0].unlink()
        with pytest.raises(InputError, match="no image at"):
            chat.attach(paths[0])
        chat.attach(paths[1])
        with pytest.raises(InputError, match="Type /new"):
            ask(chat, "word " * 9000)
        ask(chat, "And this?")
        first, second = (turn.context for turn in side._turns)
        chat.attach(paths[1])
        chat.restart()
        assert not chat.images
    placeholder = json.loads((folder / "config.json").read_text())["image_token_id"]
    assert first == trained.ids and second.count(placeholder) == 2 * first.count(placeholder)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name a run or a model"),
        ([MODEL], "The message is empty"),
        ([MODEL, "-m", "other"], "both name the model"),
        ([MODEL, "-p", "?", "--compare"], "is a whole model"),
        ([MODEL, "-p", "?", "--image", "a.png"], "is a text model"),
        ([MODEL, "-p", "?", "--image", "a.png", "--tools", "t.py"], "cannot be used with --vlm"),
        ([MODEL, "-p", "word " * 9, "--max-seq-len", 20], "over --max-seq-len"),
        (["./no/such/run", "-p", "?"], "There is no folder"),
    ],
)
def test_bad_input_is_explained(arguments, words):
    result = invoke("chat", *arguments, status=2)
    assert words in result.stderr and not result.stdout


def test_a_runs_own_tools_start_only_if_they_are_named(tmp_path):
    marker, tools = tmp_path / "ran", tmp_path / "own.py"
    tools.write_text(f"open({str(marker)!r}, 'w')")
    flags = ("chat", saved_run(tmp_path, tools=str(tools), reward="r.py:r"), "-p", "?")
    assert invoke(*flags, status=2).stderr.endswith(f"add: --tools {tools}\n")
    invoke(*flags, "--tools", "none", "--max-completion-length", 1)
    assert not marker.exists()


@pytest.mark.slow
def test_tools_run_and_their_results_stay_in_the_conversation(script, tmp_path):
    (replies, prompts), tools = script, tmp_path / "tools.py"
    tools.write_text(TOOLS)
    replies += [f"Wait.\n{CALL % 1}\n{CALL % 5}", "Six.", CALL % 0, CALL % 7, CALL % 8]

    def interrupt(shown):
        if shown[0].text("call"):
            signal.raise_signal(signal.SIGINT)

    with chatting(model=MODEL, tools=str(tools), max_turns=2) as chat:
        [reply] = chat.ask("Add", lambda _: None)
        assert [passage.shown for passage in reply.passages] == [
            *("Wait.", '-> add({"a": 1})', '-> add({"a": 5})', "<- 2", "<- 6", "Six.")
        ]
        assert chat.ask("Hang", interrupt)[0].cut_short == "Stopped."
        [reply] = chat.ask("Again", lambda _: None)
    assert reply.text("result") == "8" and "--max-turns 2" in reply.cut_short
    assert "Adds one." in prompts[0] and prompts[2].startswith(prompts[1] + "Six.")


@pytest.mark.slow
def test_an_environment_lasts_for_a_conversation(script, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    script[0].extend([CALL % 2, "Done."] * 3)
    with chatting(model=MODEL, environment=f"{tmp_path}/tools.py:Counter") as chat:
        counts = [chat.ask("Go.", lambda _: None)[0].text("result") for _ in range(2)]
        chat.restart()
        counts.append(chat.ask("Go.", lambda _: None)[0].text("result"))
    assert counts == ["2", "4", "2"] and script[1][2].count("Go. Count.") == 1


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pmetal", "chat", MODEL, "--temperature", "0"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)

    def wait_for(text, least=0):
        seen, end = b"", time.monotonic() + 120
        while text not in seen or len(seen) < least:
            assert time.monotonic() < end and b"Traceback" not in seen, seen
            seen += os.read(ours, 4096) if select.select([ours], [], [], 1)[0] else b""

    prompt = b"\x1b[?2004h"  # which turns bracketed paste on
    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            wait_for(prompt)
            os.write(ours, b"\x1b[200~One\ntwo\x1b[201~\r")
            wait_for(b"\x1b[?2004l")
            wait_for(b"", least=40)
            process.send_signal(signal.SIGINT)
            wait_for(b"Stopped.")
            os.write(ours, b"/new\r")
            wait_for(b"new conversation")
            time.sleep(1)
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
