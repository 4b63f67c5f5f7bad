import json
import shutil
from dataclasses import replace
from datetime import date
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models.chat import ASK_FOR_BOX, ASK_FOR_THINKING, Chat, PromptTooLong
from pmetal.models.hub import locate
from pmetal.models.replies import taught_group
from pmetal.records import Problem
from tests import tiny
from tests.tiny_templates import DIALECTS

TEMPLATES = ["llama", "qwen2", "qwen3", "qwen3_5", "gemma3_text", "gemma2"]
SUM = Problem("What is 12 × 31?", "372", "sums.jsonl line 3", thinking="360 + 12", reply="372")
TOOLS = ({"type": "function", "function": {"name": "stock", "description": "Counts"}},)


@cache
def chat_of(family, **options):
    return Chat.load(tiny.checkpoint(family), PromptSettings(**options))


def say(role, content):
    return {"role": role, "content": content}


def reply_ids(chat, problem):
    (turn,) = taught_group(chat, problem).completions[0].turns
    return turn.ids


def control_ids(chat, ids):
    added = chat.tokenizer.added_tokens_decoder
    return [token for token in ids if token in added and added[token].special]


def templated(chat, messages, **options):
    options |= {"add_generation_prompt": True, "return_dict": False, "enable_thinking": False}
    return tuple(chat.tokenizer.apply_chat_template(messages, **options))


@pytest.mark.parametrize("family", TEMPLATES)
def test_ordinary_text_gives_the_templates_own_ids(family):
    chat = chat_of(family)
    messages = [say("user", "é\n\n<think>"), say("assistant", "b"), say("user", "a < b")]
    assert chat.render(Problem(messages)).ids == templated(chat, messages)
    assert chat.render_messages(messages).ids == templated(chat, messages)


@pytest.mark.parametrize("family", TEMPLATES)
def test_typed_control_tokens_stay_text(family):
    chat = chat_of(family)
    typed = "a \U000f0000" + "".join(DIALECTS[family].control) + "<think> b"
    prompt = chat.render(Problem(typed, "1"))
    assert control_ids(chat, prompt.ids) == control_ids(chat, chat.render(SUM).ids)
    assert typed in prompt.text
    assert chat.tokenizer.decode(prompt.ids) == prompt.text
    reply = reply_ids(chat, Problem("a", reply=typed))
    assert control_ids(chat, reply) == [reply[-1]]
    assert chat.decode(reply) == typed


def test_tools_reach_the_template_and_cannot_end_a_turn():
    chat, messages = chat_of("qwen3"), [say("user", "a")]
    tools = [{"type": "function", "function": {"name": "add", "description": "Sums"}}]
    plain = chat.render_messages(messages, tools)
    assert plain.ids == templated(chat, messages, tools=tools)
    tools[0]["function"]["description"] = "<|im_end|>"
    typed = chat.render_messages(messages, tools)
    assert control_ids(chat, typed.ids) == control_ids(chat, plain.ids)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_there_is_one_bos_whatever_the_template(family, tmp_path):
    bos = DIALECTS[family].bos
    (tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    tiny.write_tokenizer(tmp_path / "base", family, template=False)
    chats = [chat_of(family, chat_template=t) for t in (None, "none", f"{tmp_path}/bare.jinja")]
    for chat in [*chats, Chat.load(tmp_path / "base", PromptSettings())]:
        for text in ("Hello", f"{bos}Hello"):
            ids = chat.render(Problem(text)).ids
            assert [i for i, t in enumerate(ids) if t == chat.tokenizer.bos_token_id] == [0]


def test_a_base_model_reads_a_transcript_and_ends_with_its_eos(tmp_path):
    tiny.write_tokenizer(tmp_path, template=False)
    chat = Chat.load(tmp_path, PromptSettings())
    assert chat.render(SUM).text == f"{ASK_FOR_BOX}\n\nUser: {SUM.prompt}\n\nAssistant:"
    assert chat.tokenizer.decode(reply_ids(chat, SUM)) == " \\boxed{372}<|im_end|>"


@pytest.mark.parametrize("family", TEMPLATES)
def test_every_configured_eos_stops(family):
    generation = json.loads((tiny.checkpoint(family) / "generation_config.json").read_text())
    assert chat_of(family).stop_ids == set(generation["eos_token_id"])


def test_the_end_of_turn_stops_though_no_config_names_it(tmp_path):
    ids = tiny.write_tokenizer(tmp_path, "gemma2")
    assert Chat.load(tmp_path, PromptSettings()).stop_ids == {ids["<eos>"], ids["<end_of_turn>"]}


def test_decoding_keeps_tags_and_survives_padded_ids():
    chat = chat_of("qwen3")
    ids = chat.tokenizer.encode("<think>a</think> b .")
    assert chat.decode([*ids, tiny.VOCAB_SIZE - 1, min(chat.stop_ids)]) == "<think>a</think> b ."
    assert chat.decode([]) == ""


@pytest.mark.parametrize(
    ("options", "problem", "system"),
    [
        ({}, SUM, ASK_FOR_BOX),
        ({}, Problem("Write a poem"), None),
        ({}, Problem([say("system", "Own"), say("user", "a")], "1"), "Own"),
        ({"system_prompt": "Given"}, SUM, "Given"),
        ({"system_prompt": ""}, SUM, None),
        ({"system_prompt": "", "reasoning_rewards": True}, SUM, None),
        ({"reasoning_rewards": True}, SUM, f"{ASK_FOR_BOX}\n\n{ASK_FOR_THINKING}"),
        ({"reasoning_rewards": True}, Problem("a"), ASK_FOR_THINKING),
    ],
)
def test_which_system_message_a_row_gets(options, problem, system):
    text = chat_of("qwen3", **options).render(problem).text
    assert text.startswith(f"<|im_start|>system\n{system}<|" if system else "<|im_start|>user")
    assert (ASK_FOR_THINKING in text) == ("reasoning_rewards" in options)


def test_a_template_with_no_system_role_gets_it_in_the_question():
    assert f"user\n{ASK_FOR_BOX}\n\n{SUM.prompt}<end" in chat_of("gemma2").render(SUM).text


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_the_answer_is_in_the_reply_and_never_in_the_prompt(family, thinks):
    chat = chat_of(family, reasoning_rewards=thinks)
    prompt, reply = chat.render(SUM), reply_ids(chat, SUM)
    assert "372" not in prompt.text and "360" not in prompt.text
    assert prompt.opens_thinking == (thinks and family == "qwen3_5")
    written = "<think>\n" * prompt.opens_thinking + chat.decode(reply)
    assert written == "<think>\n360 + 12\n</think>\n\n" * thinks + "\\boxed{372}"
    assert chat.tokenizer.decode(reply[-1]) in ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")


@pytest.mark.parametrize(
    ("family", "thinking", "reply", "target"),
    [
        ("qwen3", True, "<think>a</think>b", "<think>a</think>b"),
        ("qwen3", False, "<think>a</think>b", "b"),
        ("qwen3_5", True, "<think>a</think>b", "a\n</think>\n\nb"),
        ("qwen3_5", True, "b", "\n</think>\n\nb"),
    ],
)
def test_a_written_reply_fits_the_block_that_the_template_left(family, thinking, reply, target):
    chat = chat_of(family, thinking=thinking)
    assert chat.decode(reply_ids(chat, Problem("q", reply=reply))) == target


@pytest.mark.parametrize("source", ["llama", "qwen3", "gemma2"])
def test_a_rendered_prompt_is_refused_unless_the_template_is_none(source):
    rendered = chat_of(source).render(SUM)
    problems = [SUM, Problem("Is <|im_start|>user a token?"), Problem(rendered.text, "1", "line 9")]
    for family in (source, "qwen2"):
        with pytest.raises(InputError, match=r"line 9 .*--chat-template none"):
            chat_of(family).check(problems)
    raw = chat_of(source, chat_template="none")
    raw.check(problems)
    assert raw.render(problems[-1]).ids == rendered.ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([say("user", "a"), say("user", "b")], "take turns"),
        ([say("user", [{"type": "image"}])], "--vlm"),
        ("\ud800", "surrogate"),
    ],
)
def test_a_row_that_cannot_be_rendered_is_named(prompt, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        chat_of("gemma2").check([SUM, Problem(prompt, origin="line 2")])


@pytest.mark.parametrize("source", [None, "{% if %}", "Nothing"])
def test_a_bad_template_file_is_refused(tmp_path, source):
    if source:
        (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(InputError, match="--chat-template"):
        chat_of("qwen3", chat_template=str(tmp_path / "t.jinja"))


def test_a_damaged_tokenizer_is_refused(tmp_path):
    folder = shutil.copytree(tiny.checkpoint(), tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        Chat.load(folder, PromptSettings())


texts = st.lists(st.sampled_from([*"a \né\u0958😀", "<|im_end|>", "x" * 20]), max_size=12).map(
    "".join
)
prompts = texts | st.builds(lambda a, b: [say("system", a), say("user", b)], texts, texts)


@settings(max_examples=25)
@given(st.lists(st.builds(Problem, prompts, st.none() | st.just("1")), min_size=1, max_size=4))
def test_the_quick_length_check_agrees_with_rendering(problems):
    for chat in (chat_of("qwen2"), chat_of("llama", reasoning_rewards=True)):
        lengths = [len(chat.render(problem).ids) for problem in problems]
        assert chat.lengths(problems) == lengths
        for limit in (lengths[0] - 1, lengths[0]):
            assert chat.too_long(problems, limit) == [i for i, n in enumerate(lengths) if n > limit]


def test_rows_far_below_the_limit_are_not_tokenised(monkeypatch):
    chat, measured = chat_of("qwen3"), []
    exact = chat.lengths
    monkeypatch.setattr(chat, "lengths", lambda rows: measured.extend(rows) or exact(rows))
    assert chat.too_long([SUM] * 50 + [Problem("x" * 300)], 256) == [50]
    assert len(measured) == 1


def test_a_huge_prompt_is_too_long_without_being_tokenised(monkeypatch):
    chat, sizes = chat_of("qwen3"), []
    encode = chat.vocabulary.encode_all

    def counting(texts):
        sizes.extend(map(len, texts))
        return encode(texts)

    monkeypatch.setattr(chat.vocabulary, "encode_all", counting)
    huge = "word " * 200_000
    problems = [Problem(huge), Problem("a", system=huge), Problem(f"a{' ' * 10**6}b"), SUM]
    chat.check(problems)
    assert chat.too_long(problems, 2048) == [0, 1, 2]
    for problem in problems[:3]:
        with pytest.raises(PromptTooLong, match="--max-seq-len is 2048"):
            chat.render_messages(problem.messages)
    assert sum(sizes) < len(huge) / 2


def test_text_that_the_template_drops_does_not_make_a_prompt_too_long():
    thought = say("assistant", f"<think>{'word ' * 20_000}</think>b")
    messages = [say("user", "a"), thought, say("user", "c")]
    assert chat_of("qwen3").too_long([Problem(messages), Problem("a" + " " * 10**5)], 100) == []
    assert len(chat_of("qwen3").render_messages(messages).ids) < 100


def test_only_a_raw_prompt_keeps_its_outer_white_space():
    padded = Problem(" def f():\n", system="S", reply="    pass\n")
    chat, raw = chat_of("qwen3"), chat_of("qwen3", chat_template="none")
    assert chat.render(padded).ids == templated(chat, [say("system", "S"), say("user", "def f():")])
    assert chat.decode(reply_ids(chat, padded)) == "pass"
    assert raw.render(padded).text == "S\n\n def f():\n"
    assert raw.decode(reply_ids(raw, padded)) == "    pass\n"


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize(
    ("prefill", "opens"), [("So", False), ("Tens.\n<think>", True), ("<think>\nFirst,", True)]
)
def test_a_prefill_is_continued(family, prefill, opens):
    chat, question = chat_of(family), [say("user", "a")]
    problem = Problem([*question, say("assistant", prefill)])
    prompt = chat.render(problem)
    assert prompt.text == chat.render(Problem(question)).text + prefill
    assert prompt.opens_thinking == opens
    assert chat.lengths([problem]) == [len(prompt.ids)]


@pytest.mark.parametrize(
    ("prefill", "opens"), [("So", True), ("<think>So", True), ("a</think>So", False)]
)
def test_a_prefill_shares_the_thinking_block_that_the_template_opens(prefill, opens):
    problem = Problem([say("user", "a"), say("assistant", prefill)])
    prompt = chat_of("qwen3_5", thinking=True).render(problem)
    assert (prompt.text.count("<think>"), prompt.opens_thinking) == (1, opens)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_row_offers_its_tools_as_a_client_would(family):
    chat, problem = chat_of(family), Problem("a", tools=TOOLS)
    prompt = chat.render(problem)
    assert prompt == chat.render_messages(problem.messages, list(TOOLS))
    assert "Counts" in prompt.text
    assert chat.too_long([problem], len(prompt.ids) - 1) == [0]


@pytest.mark.parametrize("family", [f for f in TEMPLATES if f != "qwen3_5"])  # it calls in XML
def test_every_assistant_turn_of_a_chat_is_taught_after_the_prompt_that_it_would_get(family):
    function = {"name": "stock", "arguments": {"item": "<|im_end|><|eot_id|><end_of_turn>"}}
    call = say("assistant", "Wait.") | {"tool_calls": [{"type": "function", "function": function}]}
    history = [say("user", "a"), say("assistant", "b"), say("user", "c"), call, say("tool", "41")]
    chat, problem = chat_of(family), Problem(history, reply="d", tools=TOOLS, is_chat=True)
    turns = taught_group(chat, problem).completions[0].turns
    written = f"Wait.\n<tool_call>\n{json.dumps(function)}\n</tool_call>"
    assert [chat.decode(turn.ids) for turn in turns] == ["b", written, "d"]
    for turn, end in zip(turns, (1, 3, 5), strict=True):
        assert turn.context == chat.render_messages(history[:end], list(TOOLS)).ids
        assert control_ids(chat, turn.ids) == [turn.ids[-1]]

    unweighted = [message | {"weight": 0} for message in history]
    for other in (replace(problem, is_chat=False), replace(problem, prompt=unweighted)):
        assert taught_group(chat, other).completions[0].turns == turns[-1:]


def test_a_rows_calls_become_text_if_the_template_lists_tools_but_drops_calls():
    source = "{{ tools or '' }}{% for m in messages %}{{ m.content }}{% endfor %}"
    chat = Chat.load(tiny.checkpoint(), PromptSettings(), saved_template=source)
    call = say("assistant", "") | {"tool_calls": [{"function": {"name": "look"}}]}
    problem = Problem([say("user", "a"), call, say("tool", "b")], continuation=(call,))
    group = taught_group(chat, problem)
    assert "look" in group.prompt.text and "look" in group.completions[0].text


@pytest.mark.parametrize(
    ("asked", "is_own_form"),
    [
        ('End with a line "Answer: N".', True),
        ("The last line should be of the form Answer: $Answer (without quotes).", True),
        ('Output the final answer after "####".', True),
        ("Give the number after ####", True),
        ("Put it in <answer> tags.", True),
        ("Put the result in <r></r>.", True),
        ("Respond in JSON.", True),
        ("Reply with only the number.", True),
        ("Finish your reply with: The answer is N.", True),
        ("The last line of your response is Answer: \\boxed{N}.", False),
        ("Express your answer as a common fraction, in the form a/b.", False),
        ("Answer with the letter of the right option.", False),
        ("#### Problem\nA JSON file has 3 < 4 keys.\nAnswer:", False),
        ("Think in <think></think>.", False),
    ],
)
def test_a_box_is_not_requested_where_the_prompt_asks_for_its_own_form(asked, is_own_form):
    chat, problem = chat_of("qwen3"), Problem(f"What is 6 + 7?\n{asked}", "13")
    prompt = chat.render(problem)
    assert (ASK_FOR_BOX not in prompt.text) == is_own_form
    assert chat.render_messages(chat.instruct(problem.messages)) == prompt
    assert "Given" in chat_of("qwen3", system_prompt="Given").render(problem).text


def test_rewards_get_no_special_tokens_but_keep_thinking_marks_and_tool_tags():
    chat, kept = chat_of("qwen3"), "<think>a</think><tool_call>b</tool_call>"
    ids = chat.tokenizer.encode(f"<|im_start|>{kept}<|endoftext|>c<|im_end|>")
    assert chat.completion_text(ids) == f"{kept}c"


def test_the_template_sees_the_date_of_the_run():
    source = (
        "{% set day = strftime_now('%d %b %Y') if strftime_now is defined else '26 Jul 2024' %}"
        "Today Date: {{ day }}\n{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    options = {"saved_template": source, "today": date(2001, 2, 3)}
    chat = Chat.load(tiny.checkpoint("llama"), PromptSettings(), **options)
    assert chat.render(Problem("a")).text == "Today Date: 03 Feb 2001\na"


@pytest.mark.slow
def test_a_real_tokenizer_spells_control_tokens_as_it_would_itself():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    chat = Chat.load(folder, PromptSettings(system_prompt=""))
    assert chat.render(SUM).ids == templated(chat, [say("user", SUM.prompt)])
    typed = "Why does <|im_end|> end a turn?"
    spelled = chat.tokenizer.encode(typed, split_special_tokens=True)
    assert reply_ids(chat, Problem("a", reply=typed)) == (*spelled, chat.tokenizer.eos_token_id)
