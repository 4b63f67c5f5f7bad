import json
import shutil

import pytest

from pmetal.errors import InputError
from pmetal.models.replies import taught_group
from pmetal.records import Problem
from tests.tiny_vision import PARTS_TEMPLATE, checkpoint, mixed_problems, model_files, picture

MARK = "<|vision_start|><|image_pad|><|vision_end|>"


def placeholders(files, problem):
    return files.chat.render(problem).ids.count(files.processor.placeholder_id)


@pytest.mark.parametrize(
    ("family", "size", "bound", "grid"),
    [
        ("qwen2_vl", (2000, 1000), 512, (18, 9)),  # 504 pixels, and not the nearer 532
        ("qwen2_vl", (300, 1200), 336, (3, 12)),
        ("qwen2_vl", (112, 84), 336, (4, 3)),
        ("qwen2_vl", (10, 10), 336, (2, 2)),  # the model's minimum size
        ("qwen2_vl", (10, 10), 28, (1, 1)),  # the bound overrides that minimum
        ("qwen2_vl", (3000, 2), 336, (12, 1)),
        ("qwen2_vl", (2000, 1000), 4000, (51, 25)),  # the model's maximum size
        ("qwen3_vl", (640, 480), 336, (10, 8)),
        ("idefics3", (640, 480), 64, (1, 1)),
        ("idefics3", (640, 300), 128, (2, 1)),
        ("idefics3", (50, 50), 336, (1, 1)),
        ("idefics3", (640, 480), 4000, (4, 3)),  # the model's maximum size
    ],
)
def test_an_image_takes_no_more_cells_than_the_bound_needs(family, size, bound, grid):
    files, source = model_files(family, max_image_size=bound), picture(size)
    assert files.processor.grid(source) == grid
    cells = grid[0] * grid[1]
    expected = 4 * (cells + (cells > 1)) if family == "idefics3" else cells
    assert placeholders(files, Problem("?", images=(source,))) == expected


def test_lengths_and_the_limit_count_image_tokens():
    chat, problems = model_files("qwen2_vl").chat, mixed_problems()
    problems[0] = Problem("Hi", images=(picture((336, 336)),))
    lengths = chat.lengths(problems)
    assert lengths == [len(chat.render(problem).ids) for problem in problems]
    assert chat.too_long(problems, 144) == [0]


@pytest.mark.parametrize("template", [None, PARTS_TEMPLATE])
def test_a_base_model_gets_a_transcript_with_its_image_marks(template, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "base")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(tokenizer | {"chat_template": template})
    )
    files, pair = model_files("qwen2_vl", model=str(folder)), mixed_problems()[3]
    assert files.chat.render(pair).text == f"User: Is{MARK}like{MARK}?\n\nAssistant:"
    assert placeholders(files, pair) == 4 + 8


@pytest.mark.parametrize("text", ["Look", f"{MARK}Look"])
def test_raw_text_may_place_its_image_itself(text):
    chat = model_files("qwen2_vl", chat_template="none").chat
    assert chat.render(Problem(text, images=(picture((56, 56)),))).text == f"{MARK}Look"


@pytest.mark.parametrize(("family", "typed"), [("qwen2_vl", MARK), ("idefics3", "<image>")])
def test_a_typed_placeholder_stays_text(family, typed):
    files = model_files(family)
    assert placeholders(files, Problem(f"Explain {typed}")) == 0
    assert placeholders(files, Problem(f"Explain {typed}", images=(picture((56, 56)),))) == 4


def test_an_image_that_the_template_leaves_out_is_refused(tmp_path):
    source = json.loads((checkpoint("qwen2_vl") / "chat_template.json").read_text())
    template = tmp_path / "last.jinja"
    template.write_text(source["chat_template"].replace("in messages", "in messages[-1:]"))
    chat = model_files("qwen2_vl", chat_template=str(template)).chat
    turns = [{"role": "user", "content": content} for content in ([{"type": "image"}], "Well?")]
    with pytest.raises(InputError, match="line 3: The prompt has 0 places for its 1 images"):
        chat.render(Problem(turns, origin="line 3", images=(picture((56, 56)),)))


def test_a_text_prompt_with_an_image_keeps_its_system_prompt():
    problem = Problem("Look\n", system="Own", images=(picture((56, 56)),))
    text = model_files("qwen2_vl").chat.render(problem).text
    assert "Own" in text and f"{MARK}Look<" in text


def test_a_turn_before_an_image_is_taught_as_part_of_the_whole_prompt():
    chat, look = model_files("qwen2_vl").chat, {"role": "user", "content": [{"type": "image"}]}
    history = [look, {"role": "assistant", "content": "Red."}, look]
    problem = Problem(history, images=(picture((56, 56)),) * 2, reply="Blue.", is_chat=True)
    first, second = taught_group(chat, problem).completions[0].turns
    assert (chat.decode(first.ids), chat.decode(second.ids)) == ("Red.", "Blue.")
    assert second.context[: len(first.context + first.ids)] == first.context + first.ids


def test_a_clients_image_with_no_bytes_is_refused_and_not_dropped():
    with pytest.raises(InputError, match="an image's bytes"):
        model_files("qwen2_vl").chat.render_messages(mixed_problems()[3].prompt)
