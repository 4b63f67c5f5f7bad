"""Tests each tool-call format. These fail if mlx-lm moves its parsers."""

import ast
import copy
import inspect
import json

import pytest

from pmetal.server.tool_calls import ParsedToolCall, ToolCallParser
from pmetal.server.tool_formats import FORMAT_NAMES, detect_format, load_format
from tests.rollout.task_app.apps import HELLO
from tests.server.scripted import scripted_server
from tests.server.test_endpoint import BARE, CALL, TOOLS, XML, both_ways
from tests.server.test_prompts import chat_of
from tests.tiny import write_tokenizer

_GLM = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
# Each of these calls f(a=1).
CALLS = {
    "function_gemma": "<start_function_call>call:f{a:1}<end_function_call>",
    "gemma4": "<|tool_call>call:f{a:1}<tool_call|>",
    "glm47": _GLM,
    "json_list": '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>',
    "json_tools": CALL,
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    '<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|><|tool_calls_section_end|>',
    "kimi_k3": '<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|open|>argument key="a" '
    'type="number"<|sep|>1<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    "laguna": _GLM,
    "longcat": "<longcat_tool_call>f<longcat_arg_key>a</longcat_arg_key>"
    "<longcat_arg_value>1</longcat_arg_value></longcat_tool_call>",
    "minicpm5": '<function name="f"><param name="a">1</param></function>',
    "minimax_m2": '<minimax:tool_call><invoke name="f"><parameter name="a">1</parameter>'
    "</invoke></minimax:tool_call>",
    "mistral": '[TOOL_CALLS]f[ARGS]{"a": 1}',
    "muse_spark": '<atem:function_calls><atem:invoke name="f"><atem:parameter name="a">1'
    "</atem:parameter></atem:invoke></atem:function_calls>",
    "python_lines": "<function_calls>f(a=1)</function_calls>",
    "pythonic": "<|tool_call_start|>[f(a=1)]<|tool_call_end|>",
    "qwen3_coder": XML,
}
F = ParsedToolCall("f", {"a": 1})


def parser(name):
    return ToolCallParser(TOOLS, format=load_format(name))


@pytest.mark.parametrize("name", sorted(FORMAT_NAMES))
def test_every_format_is_parsed_and_no_part_of_a_call_is_streamed(name):
    text = f"Let me see. {CALLS[name]}{CALLS[name]}"
    assert parser(name).split(text) == ("Let me see.", [F, F])
    settled = [parser(name).settled(text[:end]) for end in range(len(text) + 1)]
    assert settled[-1] == "Let me see." and all(map("Let me see.".startswith, settled))
    assert parser(name).split(CALL) == parser(name).split(BARE) == ("", [F])


@pytest.mark.parametrize("name", sorted(FORMAT_NAMES))
def test_a_call_that_is_cut_off_never_loses_its_arguments(name):
    for end in range(len(CALLS[name])):
        text = CALLS[name][:end]
        assert parser(name).split(text, truncated=True) in [(text, []), ("", [F])]


@pytest.mark.parametrize("name", sorted(FORMAT_NAMES))
def test_no_parser_runs_the_models_text(name, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    schemas = ({"type": kind} for kind in ("integer", "object", "other"))
    for schema in schemas:
        tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
        ToolCallParser(tools, format=load_format(name)).split(CALLS[name].replace("1", code))
    assert not (tmp_path / "ran").exists()
    source = inspect.getsource(inspect.getmodule(load_format(name)._parse))
    used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    assert not used & {"eval", "exec", "compile", "__import__"}


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}]', "", 1),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", 1),
        ("pythonic", "<|tool_call_start|>[f(a=1), f(a=1)]<|tool_call_end|>Wait.", "Wait.", 2),
        ("pythonic", "<|tool_call_start|>[f(a={1, 2})]<|tool_call_end|>", ..., 0),
        ("glm47", "<tool_call>{oops</tool_call>", ..., 0),
        ("json_tools", CALL.replace("1", "[" * 150 + "]" * 150), ..., 0),
        ("json_tools", CALLS["gemma4"], ..., 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_variants_and_text_that_is_no_call(name, text, content, calls):
    assert parser(name).split(text) == (text if content is ... else content, [F] * calls)


def test_the_format_comes_from_the_template_in_use_or_the_tokenizers_config(monkeypatch):
    chat = copy.copy(chat_of("qwen2"))
    chat.template_source = {"default": "", "tool_use": "[TOOL_CALLS]"}
    for named, expected in [(None, "mistral"), ("..server", "mistral"), ("laguna", "laguna")]:
        monkeypatch.setitem(chat.tokenizer.init_kwargs, "tool_parser_type", named)
        assert detect_format(chat).name == expected


@pytest.mark.parametrize("name", ["mistral", "gemma4", "pythonic", "kimi_k2"])
def test_the_server_parses_calls_whose_marks_are_special_tokens(tmp_path, name):
    form = load_format(name)
    write_tokenizer(tmp_path, "qwen2", extra_tokens=[m for m in (form.start, form.end) if m])
    if name != "pythonic":  # LFM2.5 has the marks only in its vocabulary
        config = json.loads((tmp_path / "tokenizer_config.json").read_text())
        config["chat_template"] += f"{{# {form.start} {form.end} #}}"
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    said = {}
    with scripted_server(lambda _: said["text"], folder=tmp_path) as (client, engine):
        choice = both_ways((client, engine, said), "Hm. " + CALLS[name] * 2, tools=TOOLS)
        again = [*HELLO, choice.message]
        later = client.chat.completions.create(model="", messages=again, tools=TOOLS, seed=0)
    calls = choice.message.tool_calls + later.choices[0].message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Hm.", "tool_calls")
    assert [call.function.arguments for call in calls] == ['{"a": 1}'] * 4
    assert len({call.id for call in calls}) == 4
    assert name != "kimi_k2" or calls[-1].id == "functions.f:3"
