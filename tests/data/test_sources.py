import json

import pytest

from pmetal.config.sections import DataSettings
from pmetal.data.dataset import load_dataset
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
def test_a_single_file_ignores_the_splits_name_but_applies_its_slice(
    load, save, caplog, split, notices
):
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


def test_training_rows_are_held_out_only_when_asked_for(load, save, tmp_path):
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


def test_a_missing_file_suggests_a_similar_name(load, save, tmp_path):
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


def evaluated(source, split=""):
    settings = DataSettings(dataset=str(source), split=split)
    return load_dataset(settings, default_splits=("test", "validation"))


def test_evaluation_reads_training_rows_only_when_asked(save, tmp_path):
    file = save("train.jsonl", lines("a"))
    with pytest.raises(InputError, match=r"no split 'test' or 'validation'.*--split train"):
        evaluated(tmp_path)
    assert evaluated(tmp_path, "train").split == "train"
    assert evaluated(file).split is None
    save("dev.jsonl", lines("v"))
    assert evaluated(tmp_path).split == "validation"


def test_training_reads_test_rows_only_when_asked(load, save, tmp_path):
    save("test.jsonl", lines("t"))
    with pytest.raises(InputError, match=r"no split 'train'; it has \['test'\].*--split test"):
        load(tmp_path)
    assert load(tmp_path, split="test").split == "test"


@pytest.mark.parametrize(
    "files",
    [
        "problems.jsonl holdout.jsonl",
        "train.jsonl train_old.jsonl",
        "train.jsonl train(1).jsonl",
        "train.jsonl geometry.jsonl",
        "train_algebra.jsonl train_geometry.csv",
        "train_v1.jsonl train_v2.jsonl",
        "train_1k.jsonl train_10k.jsonl",
        "train_2024-01-05.jsonl train_2024-02-01.jsonl",
        "train-0-of-1.jsonl train-0-of-2.jsonl",
        "train/a.jsonl train/a_old.jsonl",
        "train/a.jsonl backup/train/b.jsonl",
    ],
)
def test_an_ambiguous_folder_is_refused_with_its_files(load, save, tmp_path, files):
    first, second = files.split()
    path = save(first, lines("a"))
    save(second, lines("b"))
    with pytest.raises(InputError, match="may or may not belong") as refused:
        load(tmp_path)
    assert repr(first) in str(refused.value)
    assert repr(second) in str(refused.value)
    assert prompts(load(tmp_path, split=path.name)) == "a"


def test_another_table_beside_the_split_is_left_out_and_named(load, save, tmp_path, caplog):
    save("train.jsonl", lines("a"))
    save("samples.jsonl", '{"question": "b", "sample": "c"}')
    assert prompts(load(tmp_path)) == "a"
    assert "leaving out ['samples.jsonl']" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        "train/algebra.jsonl train/geometry.csv",
        "part-1.jsonl part-2.jsonl stats.json",
        "data/train-00000-of-00002-0a1b2c3d4e5f6a7b.jsonl "
        "data/train-00001-of-00002-ffffeeee11112222.jsonl",
    ],
)
def test_the_shards_of_one_set_are_all_read(load, save, tmp_path, files):
    for file, prompt in zip(files.split(), "abc", strict=False):
        save(file, lines(prompt))
    assert prompts(load(tmp_path)) == "ab"


def labelled(**splits):
    rows = ({"problem": prompt, "Split": split} for prompt, split in splits.items())
    return "\n".join(map(json.dumps, rows))


def test_a_split_column_divides_a_file(load, save, caplog):
    path = save("a.jsonl", labelled(t="test", a="Train", v="dev", b=None, u="test"))
    assert prompts(load(path)) == "ab"
    assert "leaving out: 2 test, 1 validation" in caplog.text
    assert prompts(load(path, split="train[1:]")) == "b"
    assert prompts(load(path, split="validation")) == "v"
    assert prompts(load(path, held_out=str(path))) == "tu"
    assert (load(path).split, evaluated(path).split) == ("train", "test")


def test_a_split_column_with_one_value_keeps_every_row(load, save):
    assert prompts(load(save("a.jsonl", labelled(a="test", b="test")))) == "ab"
    assert prompts(load(save("a.jsonl", labelled(a="easy", b="hard")))) == "ab"
    with pytest.raises(InputError, match="--split train"):
        evaluated(save("a.jsonl", labelled(a="train")))


def image_row(path):
    return json.dumps({"problem": "Q", "image": str(path)})


def test_an_image_path_starts_at_the_file_or_else_at_the_datasets_root(load, save, tmp_path):
    save("data/train.jsonl", image_row("images/1.png"))
    at_root = save("images/1.png", "")
    assert load(tmp_path).problems[0].images == (at_root,)
    beside = save("data/images/1.png", "")
    assert load(tmp_path).problems[0].images == (beside,)


@pytest.mark.parametrize(
    "written", ["../private.png", "{}", "file://{}", "link.png", "up/private.png"]
)
def test_an_image_outside_the_dataset_is_refused(load, save, tmp_path, written):
    private = save("private.png", "")
    path = save("set/train.jsonl", image_row(written.format(private)))
    (path.parent / "link.png").symlink_to(private)
    (path.parent / "up").symlink_to(tmp_path)
    for source in (path, path.parent):
        with pytest.raises(InputError, match="outside the dataset's folder"):
            load(source)
    assert load(tmp_path).problems[0].images[0].samefile(private)


@pytest.mark.parametrize("name", ["train-2.jsonl", "README.md"])
def test_a_link_that_leaves_the_folder_is_refused(load, save, name):
    folder = save("set/train-1.jsonl", lines("a")).parent
    (folder / name).symlink_to(save("private.jsonl", lines("p")))
    with pytest.raises(InputError, match=f"{name} is a link to a file outside"):
        load(folder)


def test_a_card_cannot_name_a_file_outside_the_folder(load, save):
    save("private.jsonl", lines("p"))
    save("set/README.md", "---\nconfigs:\n- config_name: a\n  data_files: ../private.jsonl\n---\n")
    with pytest.raises(InputError, match="no file inside the dataset"):
        load(save("set/rows.jsonl", lines("a")).parent)
