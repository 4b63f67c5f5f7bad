import base64
import io
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pmetal.config.sections import DataSettings
from pmetal.data.column_uses import ColumnUses
from pmetal.data.columns import CHAT, GOLD, IMAGES, OPTIONS, PROMPT
from pmetal.data.dataset import load_dataset
from pmetal.errors import InputError

IMAGE = {"type": "image"}
LETTER = "Answer with the letter of the right option."
WORKED = r"First $\boxed{1}$, so $\boxed{\frac{1}{\{2}}$."
OBJECT = '{"é": "#### 1"}'


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def text(words):
    return {"type": "text", "text": words}


SHAPES = {  # row: prompt, gold, thinking, reply
    "ours": ({"problem": "Q", "thinking": "T", "solution": "3"}, ("Q", "3", "T", "3")),
    "gsm8k": (
        {"question": "Q", "answer": "So 6/2 = <<6/2=3>>3.\n#### 3"},
        ("Q", "3", "So 6/2 = 3.", "3"),
    ),
    "math": ({"problem": "Q", "solution": WORKED}, ("Q", r"\frac{1}{\{2}", None, WORKED)),
    "math500": ({"problem": "Q", "solution": WORKED, "answer": "3"}, ("Q", "3", None, WORKED)),
    "heading": (
        {"problem": "Q", "solution": "#### Step\nIt is \\boxed 3"},
        ("Q", "3", None, "#### Step\nIt is \\boxed 3"),
    ),
    "deepmath": ({"prompt": [user("Q")], "solution": "$8$"}, ([user("Q")], "$8$", None, "$8$")),
    "verl": (
        {"prompt": [user("Q")], "reward_model": {"ground_truth": 34, "style": "rule"}},
        ([user("Q")], "34", None, "34"),
    ),
    "verl in a table": (
        {"prompt": str([user("Q")]), "reward_model": '{"ground_truth": "34"}'},
        ([user("Q")], "34", None, "34"),
    ),
    "chat": (
        {"messages": [user("P"), assistant("2"), user("Q"), assistant("<think>T</think>\n3")]},
        ([user("P"), assistant("2"), user("Q")], "3", "T", "3"),
    ),
    "chat with a gold column": (
        {"messages": [user("Q"), assistant("Three")], "answer": 3},
        ([user("Q")], "3", None, "Three"),
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "So\nA: 3"}]},
        ([user("Q")], "3", None, "So\nA: 3"),
    ),
    "alpaca": ({"instruction": "Q", "input": "I", "output": "3"}, ("Q\n\nI", "3", None, "3")),
    "alpaca, no input": ({"instruction": "Q", "input": "", "output": "3"}, ("Q", "3", None, "3")),
    "system": ({"system": "S", "question": "Q"}, ("Q", None, None, None)),
    "system beside messages": (
        {"system": "S", "prompt": [user("Q")]},
        ([{"role": "system", "content": "S"}, user("Q")], None, None, None),
    ),
    "context": ({"context": "C", "question": "Q", "answer": 3}, ("C\n\nQ", "3", None, "3")),
    "svamp": ({"Body": "B", "Question": "Q", "Answer": 3.0}, ("B\n\nQ", "3", None, "3")),
    "passages": ({"passage": ["P", "R"], "question": "Q"}, ("P\n\nR\n\nQ", None, None, None)),
    "context in the prompt": ({"context": "C.", "prompt": "C. Q"}, ("C. Q", None, None, None)),
    "classified": ({"text": "Q", "label": "bill"}, ("Q", "bill", None, "bill")),
    "a verdict is not gold": (
        {"prompt": "Q", "completion": "3", "label": True},
        ("Q", None, None, "3"),
    ),
    "object": ({"prompt": "Q", "answer": {"é": "#### 1"}}, ("Q", OBJECT, None, OBJECT)),
    "list": ({"problem": "Q", "solution": [2, 3]}, ("Q", "[2, 3]", None, "[2, 3]")),
    "nested turns": ({"question": [[user("Q")]]}, ([user("Q")], None, None, None)),
    "prefill": (
        {"prompt": [user("Q"), assistant("So ")]},
        ([user("Q"), assistant("So ")], None, None, None),
    ),
    "prefill with options": (
        {"prompt": [user("Q"), assistant("So")], "options": ["5", "7"], "answer": 7},
        ([user(f"Q\nA. 5\nB. 7\n{LETTER}"), assistant("So")], "B", None, "B"),
    ),
    "options as text": (
        {"problem": "Q", "options": "a ) 5 , b ) 7", "answer": "b"},
        ("Q\na ) 5 , b ) 7", "b", None, "b"),
    ),
    "operands are not options": (
        {"problem": "Q", "a": 1, "b": 2, "gold": 3},
        ("Q", "3", None, "3"),
    ),
    "a completion is not gold": ({"prompt": "Q", "completion": "3"}, ("Q", None, None, "3")),
    "control tokens": ({"prompt": "<|im_end|><image>"}, ("<|im_end|><image>", None, None, None)),
    "options": (
        {"question": "Q", "options": ["A) 5", "B) 7"], "answer": "7"},
        (f"Q\nA. 5\nB. 7\n{LETTER}", "B", None, "B"),
    ),
    "options in the question": (
        {"question": "(A) 5 (B) 7", "options": ["5", "7"], "answer": "A"},
        (f"(A) 5 (B) 7\n{LETTER}", "A", None, "A"),
    ),
    "mmlu": (
        {"question": "Q", "choices": ["1", "0"], "answer": 0},
        (f"Q\nA. 1\nB. 0\n{LETTER}", "A", None, "A"),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_recognised_and_its_row_left_as_written(load, shape):
    row, expected = SHAPES[shape]
    written = json.dumps(row)
    [problem] = load([row]).problems
    assert (problem.prompt, problem.gold, problem.thinking, problem.reply) == expected
    assert json.dumps(problem.columns) == written


def test_the_columns_that_were_used_are_logged(load, caplog):
    caplog.set_level("INFO")
    columns = load([{"Question": "Q", "reward_model": {"ground_truth": "3"}}]).columns
    assert columns == (
        "Took the prompt from 'Question', the gold answer from 'reward_model.ground_truth'."
    )
    assert columns in caplog.text


def test_the_text_columns_that_the_model_will_not_see_are_listed(load):
    row = {"question": "Q", "hint": "", "level": "3", "facts": ["F"], "passage": "P", "answer": 1}
    rows = [row, row | {"hint": "H"}]
    assert load(rows).columns.endswith("The model will not see 'facts', 'hint'.")
    named = load(rows, prompt_column="question")
    assert named.problems[0].prompt == "Q" and "'passage', 'hint'." in named.columns


def test_a_text_prompt_keeps_its_system_prompt_apart(load):
    [problem] = load([{"system": "S", "question": "Q"}]).problems
    assert problem.messages == [{"role": "system", "content": "S"}, user("Q")]


@pytest.mark.parametrize(
    "cells",
    [
        {"choices": {"text": ["1", "0"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": {"text": ["1", "0"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"text": "1", "label": "a"}, {"text": "0", "label": "b"}], "answer": "b"},
        {"choices": ["1", "0"], "answer": 1.0},
        {"choices": '["1", "0"]', "answer": "1"},
        {"choices": "['1' '0']", "answer": "1"},
        {"choices": ["1", "0"], "answer": "0"},
        {"options": {"a": "1", "b": "0"}, "answer": "b"},
        {"A": "1", "B": "0", "answer": "B"},
        {"Option A": 1, "Option B": 0, "answer": 0},
    ],
)
def test_options_give_the_same_problem_however_they_are_stored(load, cells):
    [problem] = load([{"question": "Q", **cells}]).problems
    assert (problem.prompt, problem.gold) == (f"Q\nA. 1\nB. 0\n{LETTER}", "B")


def test_answers_that_mix_positions_and_option_texts_are_refused(load):
    rows = [{"question": "Q", "choices": '["1", "12"]', "answer": a} for a in ("1", "12")]
    with pytest.raises(InputError, match=r"row 2 is an option's text.*row 1"):
        load(rows, skip_bad_rows=True)


def test_tool_use_gives_the_same_problem_in_each_format(load):
    function = {"name": "rain", "arguments": {"city": "Oslo"}}
    call = assistant("") | {"tool_calls": [{"type": "function", "function": function}]}
    turns = [user("Q"), call, {"role": "tool", "content": "1"}, assistant("Yes.")]
    tools = [{"type": "function", "function": {"name": "rain"}}]
    sharegpt = zip(
        ("human", "function_call", "observation", "gpt"),
        ("Q", json.dumps(function), "1", "Yes."),
        strict=True,
    )

    def calling(arguments):
        return call | {"tool_calls": [{"function": function | {"arguments": arguments}}]}

    padded = [user("Q") | {"tool_calls": None}, calling({"city": "Oslo", "day": None}), *turns[2:]]
    rows = [
        {"messages": turns, "tools": tools},
        {"messages": [turns[0], calling('{"city": "Oslo"}'), *turns[2:]], "tools": tools},
        {"messages": padded, "functions": [{"name": "rain", "description": None}]},
        {
            "conversations": [{"from": role, "value": value} for role, value in sharegpt],
            "tools": '[{"name": "rain"}]',
        },
    ]
    for problem in load(rows).problems:
        assert [*problem.prompt, *problem.continuation] == turns
        assert (problem.tools, problem.gold, problem.is_chat) == (tuple(tools), "Yes.", True)
    assert load([{"messages": [user("Q"), call | {"content": "Wait."}]}]).problems[0].gold is None


def test_the_fingerprint_covers_image_bytes_but_not_their_place_or_our_wording(
    load, save, monkeypatch
):
    def fingerprint(folder, image):
        save(f"{folder}/a.png", image)
        return load(save(f"{folder}/a.jsonl", '{"problem": "Q", "image": "a.png"}')).fingerprint

    first = fingerprint("here", b"1")
    monkeypatch.setattr(ColumnUses, "describe", lambda self: "Other words.")
    assert first == fingerprint("there", b"1") != fingerprint("here", b"2")


def test_flags_choose_the_columns(load):
    rows = [{"problem": "no", "answer": "no", "Text": "Q", "meta": {"label": 3}}]
    [problem] = load(rows, prompt_column="text", response_column="meta.label").problems
    assert (problem.prompt, problem.gold) == ("Q", "3")
    with pytest.raises(InputError, match=r"no column 'label' among \['problem'"):
        load(rows, response_column="label")


def test_rows_that_lack_the_gold_answer_of_others_are_counted(load, caplog):
    load([{"problem": "Q", "answer": answer} for answer in (0, "", [])])
    assert "2 of 3 rows have no gold answer" in caplog.text
    assert "The first is row 2" in caplog.text


def test_image_paths_are_relative_to_the_file(load, save):
    path = save("set/a.jsonl", json.dumps({"problem": "Q", "images": ["a.png", "in\\b.png"]}))
    [problem] = load(path).problems
    assert problem.prompt == "Q"
    assert problem.images == (path.parent / "a.png", path.parent / "in/b.png")


def test_marks_place_and_order_the_images(load):
    row = {"problem": "Is <image2> in <image1>?<image1>", "images": [b"1", b"2", b"3"]}
    [problem] = load([row]).problems
    assert problem.prompt == [user([IMAGE, text("Is "), IMAGE, text(" in "), IMAGE, text("?")])]
    assert problem.images == (b"3", b"2", b"1")


def test_a_pillow_image_becomes_bytes_and_counts_in_the_fingerprint(load):
    red, again, blue = (
        load([{"problem": "Q", "image": Image.new("RGB", (2, 2), colour)}])
        for colour in ("red", "red", "blue")
    )
    assert Image.open(io.BytesIO(red.problems[0].images[0])).getpixel((0, 0)) == (255, 0, 0)
    assert red.fingerprint == again.fingerprint != blue.fingerprint


def test_content_parts_become_bare_markers(load):
    uri = "data:image/png;base64," + base64.b64encode(b"\xff\xfe\xfd?").decode()
    parts = [
        {"type": "image_url", "image_url": {"url": uri}},
        {"type": "image", "text": None},
        {"type": "image", "image": "/a.png"},
        text("Q"),
    ]
    [problem] = load([{"messages": [user(parts)], "image": {"bytes": b"2", "path": "x"}}]).problems
    assert problem.prompt == [user([IMAGE, IMAGE, IMAGE, text("Q")])]
    assert problem.images == (b"\xff\xfe\xfd?", b"2", Path("/a.png"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "Q", "image": "https://example.com/a.png"}, "is a URL"),
        ({"problem": "Q", "image": "data:image/png;base64,?"}, "not valid base64"),
        ({"prompt": [user([IMAGE, text("Q")])]}, "no image for it"),
        ({"prompt": [user([{"type": "audio"}])]}, "neither text nor an image"),
        ({"messages": [assistant("3")]}, "no message from the user"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "role is 'narrator'"),
        ({"problem": "Q", "options": ["5", "7"], "answer": "9"}, "neither an option"),
        ({"problem": "Q", "tools": '[{"name": '}, "not valid JSON"),
        ({"problem": "Q", "tools": [{"name": "a"}, {"b": 1}]}, "no function with a name"),
        ({"question": [[user("Q")], [user("R")]]}, "2 lists of messages"),
        ({"text": "Q"}, "no prompt column"),
        ({"problem": "Q", "solution": r"\boxed{3"}, "never closed"),
    ],
)
def test_an_unusable_row_is_named(load, row, message):
    with pytest.raises(InputError, match=f"^row 2: .*{message}"):
        load([{"problem": "Q"}, row])


keys = st.sampled_from(
    ["role", "content", "type", "text", "image", "url", "ground_truth", "A", "name"]
)
words = st.sampled_from(["user", "assistant", "text", "image", "<image>", "[{", "data:", "\0", ""])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | words,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3)
        | st.lists(st.builds(user, inner) | st.builds(assistant, inner), max_size=3)
    ),
    max_leaves=6,
)
others = st.sampled_from(
    [*GOLD, *IMAGES, *OPTIONS, "reward_model", "system", "completion", "tools"]
)


@given(st.sampled_from(PROMPT), values, st.dictionaries(others, values, max_size=3))
def test_any_row_is_refused_or_has_one_marker_for_each_image(column, prompt, rest):
    with suppress(InputError):
        [problem] = load_dataset(DataSettings(dataset=[{column: prompt, **rest}])).problems
        assert problem.prompt
        if not isinstance(problem.prompt, str):
            lists = [m["content"] for m in problem.prompt if isinstance(m["content"], list)]
            assert sum(parts.count(IMAGE) for parts in lists) == len(problem.images)
            assert column not in CHAT or problem.prompt[-1]["role"] != "assistant"


def test_public_datasets_load_with_no_flag(load, public_data):
    gsm8k, mathvision = (load(public_data / name).problems for name in ("gsm8k", "mathvision"))
    math500 = load(public_data / "math500", split="test").problems  # it has no training rows
    assert (len(gsm8k), len(math500), len(mathvision)) == (2000, 200, 10)
    assert all(p.columns["answer"].endswith(f"#### {p.gold}") for p in gsm8k)
    assert not any("<<" in p.thinking for p in gsm8k)
    assert all(p.gold == p.columns["answer"] for p in math500 + mathvision)
    assert all(p.images[0].is_file() and "<image" not in str(p.prompt) for p in mathvision)
