"""What follows a call in `grpo` is what follows it in the traces that `train` teaches."""

import pytest

from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.models.replies import taught_group
from pmetal.records import Problem
from pmetal.rollout.tools.results import check_template, result_ids
from tests.server.test_prompts import TOOLS, chat_of
from tests.tiny import checkpoint

CALLS = [
    {"id": f"{n:09}", "type": "function", "function": {"name": "look", "arguments": {"at": n}}}
    for n in range(2)
]
RESULTS = ["a cat", "<|im_end|> and <|eot_id|>"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("family", ["qwen2", "llama", "gemma3_text"])
def test_results_are_tokenised_as_in_a_trace(family, count):
    chat, calls, texts = chat_of(family), CALLS[:count], RESULTS[:count]
    trace = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in texts),
    ]
    problem = Problem(trace, reply="Seen.", tools=tuple(TOOLS), is_chat=True)
    first, second = taught_group(chat, problem).completions[0].turns
    assert first.context + first.ids + result_ids(chat, TOOLS, calls, texts) == second.context


def test_a_template_that_hides_results_is_refused():
    hiding = "{{ tools }}{% for m in messages if m.role != 'tool' %}{{ m }}{% endfor %}"
    chat = Chat.load(checkpoint("qwen2"), chat_of("qwen2").settings, saved_template=hiding)
    with pytest.raises(InputError, match="leaves out a tool's result"):
        check_template(chat, TOOLS)
