import json

import pytest

from pmetal.errors import InputError


def lines(*prompts):
    return "".join(json.dumps({"problem": prompt, "answer": 1}) + "\n" for prompt in prompts)


def prompts(dataset):
    return "".join(problem.prompt for problem in dataset.problems)


@pytest.mark.parametrize(
    ("split", "kept"),
    [
        ("train[:2]", "ab"),
        ("train[8:]", "ij"),
        ("train[1:3]", "bc"),
        ("train[-3:-1]", "hi"),
        ("train[:30%]", "abc"),
        ("train[-20%:]", "ij"),
        ("[:1]", "a"),
    ],
)
def test_a_slice_keeps_its_rows(load, save, split, kept):
    assert prompts(load(save("a.jsonl", lines(*"abcdefghij")), split=split)) == kept


@pytest.mark.parametrize(("split", "notices"), [("test[:1]", 1), ("[:1]", 0)])
def test_a_file_takes_the_slice_of_a_split_that_it_cannot_have(load, save, caplog, split, notices):
    assert prompts(load(save("a.jsonl", lines("a", "b")), split=split)) == "a"
    assert caplog.text.count("to choose from. The slice applies to it.") == notices


def test_a_slice_reads_no_further(load, save):
    assert prompts(load(save("a.jsonl", lines("a") + "broken"), split="train[:1]")) == "a"


def test_a_folder_gives_its_splits_with_shards_in_order(load, save, tmp_path):
    save("train-10.jsonl", lines("b"))
    save("train-2.jsonl", lines("a"))
    save("dev/part.jsonl", lines("v"))
    save("._train-2.jsonl", b"\0\5\26\7")
    assert prompts(load(tmp_path)) == "ab"
    assert prompts(load(tmp_path, split="validation")) == "v"
    assert prompts(load(tmp_path, held_out=str(tmp_path), split="train[:0]")) == "v"
    save("contest_test.jsonl", lines("t", "u"))
    assert prompts(load(tmp_path, held_out=str(tmp_path))) == "tu"
    assert prompts(load(tmp_path, held_out=f"{tmp_path}:train[1:]")) == "b"
    with pytest.raises(InputError, match=r"no split 'extra'; it has \['test', 'validation', 'tr"):
        load(tmp_path, split="extra")


def test_training_rows_are_never_taken_as_held_out_unasked(load, save, tmp_path):
    save("rows.jsonl", lines("a"))
    with pytest.raises(InputError, match="no split 'test' or 'validation'"):
        load(tmp_path, held_out=str(tmp_path))


def test_the_same_split_in_two_formats_is_read_once(load, save, tmp_path, caplog):
    save("train.jsonl", lines("a"))
    save("train.csv", "problem,answer\na,1")
    assert prompts(load(tmp_path)) == "a"
    assert "reading ['train.jsonl']" in caplog.text


def test_a_cloned_folder_follows_its_card(load, save, tmp_path):
    save("README.md", "---\nconfigs:\n- config_name: easy\n  data_files: b/*.jsonl\n---\n")
    save("a/rows.jsonl", lines("a"))
    save("b/rows.jsonl", lines("b"))
    assert prompts(load(tmp_path)) == "b"


def test_held_out_rows_take_the_column_flags_but_not_the_slice(load):
    rows = [{"text": "a"}, {"text": "b"}]
    assert prompts(load(rows[:1], held_out=rows, prompt_column="text", split="train[:1]")) == "ab"


def test_a_missing_file_suggests_its_neighbour(load, save, tmp_path):
    save("reasoning.jsonl", lines("a"))
    with pytest.raises(InputError, match=r"no file or folder .* Did you mean .*reasoning\.jsonl"):
        load(tmp_path / "reasonig.jsonl")


def test_the_fingerprint_follows_the_content_and_not_the_place(load, save):
    row = '{"problem": "a", "answer": 1, "level": 2, "image": "a.png"}\n'
    first = load(save("here/a.jsonl", row)).fingerprint
    assert load(save("there/b.jsonl", "\n" + row)).fingerprint == first
    changed = [load(save("here/a.jsonl", row.replace(old, "3"))) for old in ("1", "2", "a.png")]
    changed.append(load(save("here/a.jsonl", row), response_column="level"))
    assert len({first, *(dataset.fingerprint for dataset in changed)}) == 5
