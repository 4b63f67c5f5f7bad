"""Tests conversations that some chat templates refuse, or render only in part."""

import pytest

from pmetal.config.sections import PromptSettings
from pmetal.models.chat import Chat
from tests.server.test_prompts import TOOLS, render
from tests.tiny import checkpoint

TEMPLATE = """{{ tools | tojson if tools }}#
{%- for m in messages %}RULE|{{ m.role }}:{{ m.content }}CALLS{% endfor %}"""
CALLS = "{% for call in m.tool_calls %}{{ call.function.arguments.values() | join }}{% endfor %}"
ONE_CALL = "{{ raise_exception('One call at once') if m.tool_calls | length > 1 }}"
SYSTEM_FIRST = "{{ raise_exception('System first') if m.role == 'system' and not loop.first }}"
SKIPS_SYSTEM = "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"


@pytest.fixture
def shown(tmp_path):
    def show(messages, rule="", calls=CALLS):
        path = tmp_path / "template.jinja"
        path.write_text(TEMPLATE.replace("RULE", rule).replace("CALLS", calls))
        chat = Chat.load(
            checkpoint("qwen2"), PromptSettings(chat_template=str(path)), instruction=""
        )
        return render(chat, messages, tools=TOOLS).text.partition("#|")[2]

    return show


def two_calls(call_ids="12", result_ids="12"):
    functions = [{"name": "look", "arguments": {"at": at}} for at in "xy"]
    calls = [{"id": i, "function": f} for i, f in zip(call_ids, functions, strict=True)]
    results = [{"role": "tool", "tool_call_id": i, "content": f"r{i}"} for i in result_ids]
    asked = {"role": "user", "content": "Q"}
    return [asked, {"role": "assistant", "content": "Hm", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("", "system:S|system:D|user:Q|system:E"),
        (SYSTEM_FIRST, "system:S\n\nD\n\nE|user:Q"),
        (SKIPS_SYSTEM, "system:S\n\nD\n\nE|user:Q"),
    ],
)
def test_system_messages_are_merged_only_if_the_template_takes_just_one(shown, rule, expected):
    roles = ("system", "developer", "user", "developer")
    messages = [{"role": r, "content": c} for r, c in zip(roles, "SDQE", strict=True)]
    assert shown(messages, rule) == expected


@pytest.mark.parametrize(
    ("rule", "messages", "expected"),
    [
        ("", two_calls(), "Hmxy|tool:r1|tool:r2"),
        (ONE_CALL, two_calls(), "Hmx|tool:r1|assistant:y|tool:r2"),
        (ONE_CALL, two_calls("12", "21"), "Hmx|tool:r1|assistant:y|tool:r2"),
        (ONE_CALL, two_calls("12", "2"), "Hmx|assistant:y|tool:r2"),
        (ONE_CALL, two_calls("11", "abc"), "Hmx|tool:ra|assistant:y|tool:rb|tool:rc"),
    ],
)
def test_parallel_calls_are_split_only_if_the_template_takes_just_one(
    shown, rule, messages, expected
):
    assert shown(messages, rule) == f"user:Q|assistant:{expected}"


def test_calls_that_the_template_leaves_out_are_written_in_the_models_format(shown):
    written = '<|tool_call_start|>[look(at="x"), look(at="y")]<|tool_call_end|>Hm|tool:r1'
    assert written in shown(two_calls(), calls="{# <|tool_list_start|> #}")
