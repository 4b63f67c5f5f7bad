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
from pmetal.data.columns import GOLD, IMAGES, OPTIONS, PROMPT
from pmetal.data.dataset import load_dataset
from pmetal.errors import InputError

IMAGE = {"type": "image"}
LETTER = "Answer with the letter of the right option."
WORKED = r"First $\boxed{1}$, so $\boxed{\frac{1}{\{2}}$."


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
    "system": (
        {"system": "S", "question": "Q"},
        ([{"role": "system", "content": "S"}, user("Q")], None, None, None),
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


def test_the_columns_taken_are_said(load, caplog):
    caplog.set_level("INFO")
    columns = load([{"Question": "Q", "reward_model": {"ground_truth": "3"}}]).columns
    assert columns == (
        "Took the prompt from 'Question', the gold answer from 'reward_model.ground_truth'."
    )
    assert columns in caplog.text


def test_flags_choose_the_columns(load):
    rows = [{"problem": "no", "answer": "no", "Text": "Q", "meta": {"label": 3}}]
    [problem] = load(rows, prompt_column="text", response_column="meta.label").problems
    assert (problem.prompt, problem.gold) == ("Q", "3")
    with pytest.raises(InputError, match=r"no column 'label' among \['problem'"):
        load(rows, response_column="label")


def test_rows_that_lack_the_gold_answer_of_others_are_counted(load, caplog):
    load([{"problem": "Q", "answer": answer} for answer in (0, "", [1, 2])])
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
        ({"problem": "Q", "solution": r"\boxed{3"}, "never closed"),
    ],
)
def test_an_unusable_row_is_named(load, row, message):
    with pytest.raises(InputError, match=f"^row 2: .*{message}"):
        load([{"problem": "Q"}, row])


keys = st.sampled_from(["role", "content", "type", "text", "image", "url", "ground_truth", "A"])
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
others = st.sampled_from([*GOLD, *IMAGES, *OPTIONS, "reward_model", "system", "completion"])


@given(st.sampled_from(PROMPT), values, st.dictionaries(others, values, max_size=3))
def test_any_row_gives_a_message_or_one_marker_an_image(column, prompt, rest):
    with suppress(InputError):
        [problem] = load_dataset(DataSettings(dataset=[{column: prompt, **rest}])).problems
        assert problem.prompt
        if not isinstance(problem.prompt, str):
            lists = [m["content"] for m in problem.prompt if isinstance(m["content"], list)]
            assert sum(parts.count(IMAGE) for parts in lists) == len(problem.images)
            assert problem.prompt[-1]["role"] != "assistant"


def test_public_datasets_load_with_no_flag(load, public_data):
    gsm8k, math500, mathvision = (
        load(public_data / name).problems for name in ("gsm8k", "math500", "mathvision")
    )
    assert (len(gsm8k), len(math500), len(mathvision)) == (2000, 200, 10)
    assert all(p.columns["answer"].endswith(f"#### {p.gold}") for p in gsm8k)
    assert not any("<<" in p.thinking for p in gsm8k)
    assert all(p.gold == p.columns["answer"] for p in math500 + mathvision)
    assert all(p.images[0].is_file() and "<image" not in str(p.prompt) for p in mathvision)
