"""Each family's template: its thinking mode, its marks, and what supervised training teaches."""

from datetime import date
from unittest.mock import Mock

import pytest

from pmetal.commands.call_reader import read_calls_as
from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models.chat import ASK_FOR_BOX, ASK_FOR_THINKING, Chat
from pmetal.models.replies import taught_group
from pmetal.records import Completion, Group, Problem, Turn
from pmetal.rewards.rules import form
from pmetal.rewards.thinking import split_thinking
from pmetal.rollout.tools.results import result_ids
from tests.dialects import OWN_MARKS, WRITING, chat_in, folder_of
from tests.models.test_chat import SUM, control_ids, say
from tests.tiny_templates import DIALECTS

TOOLS = ({"type": "function", "function": {"name": "look"}},)
FUNCTION = {"name": "look", "arguments": {"at": "é"}}
CALL = {"id": "000000001", "type": "function", "function": FUNCTION}
RESULT = say("tool", "a cat") | {"tool_call_id": CALL["id"]}


def taught(chat, problem):
    turns = taught_group(chat, problem).completions[0].turns
    return [chat.tokenizer.decode(turn.ids) for turn in turns]


def sampled(chat, text):
    return chat.completion_text(chat.tokenizer.encode(text, add_special_tokens=False))


def trace(text="", calls=(CALL,), **fields):
    called = say("assistant", text) | {"tool_calls": list(calls), **fields}
    return Problem([say("user", "Look."), called, RESULT], reply="Seen.", tools=TOOLS, is_chat=True)


@pytest.mark.parametrize("dialect", WRITING)
def test_thinking_is_taught_in_the_models_marks_and_earns_the_whole_format_reward(dialect):
    chat, writing = chat_in(dialect, reasoning_rewards=True), WRITING[dialect]
    group = taught_group(chat, SUM)
    [target] = taught(chat, SUM)
    assert target == writing.thought("360 + 12", group.prompt) + writing.answer % "\\boxed{372}"
    ids = group.completions[0].ids
    assert [token for token in ids if token in chat.stop_ids] == ids[-1:]
    assert form(Completion((), chat.completion_text(ids)), group.prompt) == 1


@pytest.mark.parametrize("dialect", sorted(WRITING.keys() - {"olmo3_think"}))
@pytest.mark.parametrize("reply", ["372", "<think>360 + 12</think>372"])
def test_with_thinking_off_only_the_answer_is_taught(dialect, reply):
    chat = chat_in(dialect, thinking=False)
    [target] = taught(chat, Problem("Sum?", thinking="360", reply=reply))
    has_switch = dialect in (*OWN_MARKS, "gemma4_large", "qwen3_5", "smollm3")
    assert target == WRITING[dialect].answer % ("372" if has_switch else reply)


@pytest.mark.parametrize("dialect", OWN_MARKS)
def test_a_row_with_no_thinking_or_with_tags_in_its_reply(dialect):
    chat, writing = chat_in(dialect, thinking=True), WRITING[dialect]
    assert taught(chat, Problem("q", reply="b")) == [writing.answer % "b"]
    written = f"{writing.opening}a{writing.closing}{writing.answer % 'b'}"
    assert taught(chat, Problem("q", reply="<think>a</think>\n\nb")) == [written]


@pytest.mark.parametrize("dialect", WRITING)
def test_a_grader_never_gets_the_thinking(dialect):
    chat, writing = chat_in(dialect, thinking=True), WRITING[dialect]
    prompt = chat.render(SUM)
    thought = writing.thought("\\boxed{1}", prompt)

    def reply(text):
        return split_thinking(sampled(chat, text), prompt.opens_thinking).reply

    assert reply(thought + writing.answer % "2").strip() == "2"
    assert reply(thought.removesuffix(writing.closing)) is None
    if dialect in OWN_MARKS:
        assert reply(f"{writing.opening}</think>\\boxed{{1}}") is None


@pytest.mark.parametrize("dialect", OWN_MARKS)
def test_a_reward_reads_the_calls_that_follow_the_thinking_and_no_others(dialect):
    chat, writing, reward = chat_in(dialect, thinking=True), WRITING[dialect], Mock()
    read_calls_as(chat, Mock(rewards=[Mock(reward=reward)]))
    [read] = reward.read_calls_with.call_args.args
    group = Group(SUM, chat.render(SUM), ())

    def calls(context, text):
        turn = Turn(*(tuple(chat.vocabulary.encode(part)) for part in (context, text)), ())
        return read(Completion((turn,), ""), group, TOOLS)

    tagged = WRITING["phi3"].call.removesuffix("<|end|>")
    assert calls("", writing.opening + tagged + writing.closing + writing.call) == [FUNCTION]
    assert calls("", writing.opening + tagged) == calls(writing.opening, tagged) == []


def test_granites_wrapper_is_no_part_of_the_answer():
    assert split_thinking("<think>a</think><response>b</response>").reply == "b"
    assert split_thinking("<response>b</response>").reply == "<response>b</response>"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("no header", "no header"),
        ("a<|end|><|start|>assistant<|channel|>final<|message|>b", "a</think>b"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|chan", "<think>a</think>"),
        ("<|channel|>analysis It is 4", ""),
        ("<|channel|>final<|message|>b<|channel|>analysis<|message|>a", "b\n<think>a"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}"),
    ],
)
def test_channels_that_are_continued_cut_off_or_out_of_order(written, read):
    assert sampled(chat_in("gpt_oss"), written) == read


@pytest.mark.parametrize(
    ("dialect", "on", "off"),
    [
        ("qwen3_5", "", "<think>\n\n</think>\n\n"),
        ("gemma4", "<|think|>", ""),
        ("gemma4_large", "<|think|>", "<|channel>thought\n<channel|>"),
        ("smollm3", "Mode: /think", "<think>\n\n</think>\n"),
        ("ministral3_reasoning", "[THINK]", "[/INST][THINK][/THINK]"),
        ("granite", "<think>", ""),
        ("gpt_oss", "", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_the_thinking_mode_reaches_a_prompt_that_has_a_system_message(dialect, on, off):
    chat = chat_in(dialect)
    thinking, plain = chat.with_thinking(True).render(SUM).text, chat.render(SUM).text
    assert thinking == chat_in(dialect, thinking=True).render(SUM).text != plain
    assert ASK_FOR_BOX in thinking and ASK_FOR_BOX in plain
    assert on in thinking and plain.endswith(off)
    assert not on or on not in plain.removesuffix(off)


def test_an_adapter_keeps_the_switch_that_its_template_was_given():
    source = chat_in("gpt_oss").template_source
    again = Chat.load(folder_of("gpt_oss"), PromptSettings(), saved_template=source)
    assert again.template_source == source
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    exported = again.tokenizer.apply_chat_template(
        [say("user", "a")], enable_thinking=False, **options
    )
    assert exported == again.render(Problem("a")).text


def test_a_model_that_always_thinks_says_so(caplog):
    for dialect in ("qwen3_5", "olmo3_think"):
        Chat.load(folder_of(dialect), PromptSettings(thinking=False))
        assert ("--no-thinking has no effect" in caplog.text) == (dialect == "olmo3_think")


@pytest.mark.parametrize("dialect", WRITING)
def test_the_request_to_think_is_whole_and_names_no_foreign_marks(dialect):
    text = chat_in(dialect, reasoning_rewards=True).render(SUM).text
    is_plain = dialect in (*OWN_MARKS, "gemma4_large", "smollm3")
    assert ("First think, then" if is_plain else ASK_FOR_THINKING) in text


@pytest.mark.parametrize("dialect", OWN_MARKS)
def test_a_prefill_is_put_in_the_models_marks(dialect):
    chat, writing = chat_in(dialect, thinking=True), WRITING[dialect]
    start, (answer, stop) = chat.render(Problem("a")).text, writing.answer.split("%s")
    for prefill, shown, target in [
        ("So", f"{answer}So", f"b{stop}"),
        ("<think>So", f"{writing.opening}So", f"t{writing.closing}{answer}b{stop}"),
    ]:
        problem = Problem([say("user", "a"), say("assistant", prefill)], thinking="t", reply="b")
        prompt = chat.render(problem)
        assert (prompt.text, prompt.opens_thinking) == (start + shown, "<think>" in prefill)
        assert taught(chat, problem) == [target]


@pytest.mark.parametrize("dialect", WRITING)
def test_typed_marks_stay_text_in_every_part_of_a_trace(dialect):
    def controls(text):
        function = {"name": "look", "arguments": {"at": text}}
        called = say("assistant", text) | {
            "tool_calls": [CALL | {"function": function}],
            "thinking": text,
        }
        history = [say("system", text), say("user", text), called, RESULT | {"content": text}]
        problem = Problem(history, reply=text, thinking=text, tools=TOOLS, is_chat=True)
        turns = taught_group(chat, problem).completions[0].turns
        return [control_ids(chat, turn.context + turn.ids) for turn in turns]

    chat = chat_in(dialect, thinking=True)
    assert controls("".join(DIALECTS[dialect].control)) == controls("a")


@pytest.mark.parametrize("dialect", WRITING)
@pytest.mark.parametrize("thinks", [False, True])
def test_a_call_is_taught_as_the_model_writes_it(dialect, thinks):
    chat, writing = chat_in(dialect, thinking=thinks), WRITING[dialect]
    problem = trace(thinking="Hm.") if thinks else trace()
    first, second = taught_group(chat, problem).completions[0].turns
    prompt = chat.render_messages(problem.messages[:1], list(TOOLS))
    thought = writing.thought("Hm." * thinks, prompt) * (thinks or prompt.opens_thinking)
    assert chat.tokenizer.decode(first.ids) == thought + writing.call
    results = result_ids(chat, TOOLS, [CALL], ["a cat"])
    assert second.context[-len(results) - 1 :] == (first.ids[-1], *results)
    assert "a cat" in chat.decode(results)


@pytest.mark.parametrize("dialect", ["gemma4", "gpt_oss"])
def test_the_text_before_a_call_is_taught_and_does_not_end_the_models_turn(dialect):
    chat, problem = chat_in(dialect, thinking=True), trace("Wait.", thinking="Hm.")
    first, second = taught_group(chat, problem).completions[0].turns
    parts = split_thinking(chat.completion_text(first.ids))
    assert parts.thought.strip() == "Hm." and parts.reply.startswith("Wait.")
    results = result_ids(chat, TOOLS, [CALL], ["a cat"])
    assert second.context[-len(results) :] == results and "Wait." in chat.decode(second.context)


def test_calls_that_the_template_would_drop_are_refused():
    with pytest.raises(InputError, match="one tool call in a message"):
        taught(chat_in("gpt_oss"), trace(calls=[CALL, CALL]))


@pytest.mark.parametrize("dialect", ["smollm3", "granite", "gpt_oss"])
def test_a_template_with_a_date_keeps_the_runs(dialect):
    chat = Chat.load(folder_of(dialect), PromptSettings(), today=date(2001, 2, 3))
    assert "2001" in chat.render(Problem("a")).text


@pytest.mark.parametrize("dialect", WRITING)
def test_another_familys_rendered_prompt_is_refused(dialect):
    rendered = chat_in(dialect).render(SUM).text
    with pytest.raises(InputError, match="--chat-template none"):
        chat_in("qwen3_5").check([Problem(rendered)])
