import re
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "datasets"


def test_the_committed_files_are_what_the_generator_writes(tmp_path):
    runpy.run_path(str(FOLDER / "generate.py"))["write"](tmp_path)
    written = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(written) == 4
    assert written == {name: (FOLDER / name).read_bytes() for name in written}


@pytest.mark.parametrize(("name", "sizes"), [("reasoning", (400, 100)), ("addition", (400, 200))])
def test_no_problem_appears_twice_in_a_set_and_its_test_file(load, name, sizes):
    train, test = (load(FOLDER / f"{name}{end}.jsonl").problems for end in ("", "_test"))
    assert (len(train), len(test)) == sizes
    assert len({problem.prompt for problem in train + test}) == sum(sizes)


def test_additions_are_right_and_never_repeat_with_their_operands_swapped(load):
    train, test = (load(FOLDER / f"addition{end}.jsonl").problems for end in ("", "_test"))
    pairs = [tuple(sorted(map(int, re.findall(r"\b\d\d\b", p.prompt)))) for p in train + test]
    assert len(set(pairs)) == len(pairs)
    assert [str(a + b) for a, b in pairs] == [problem.gold for problem in train + test]


def test_the_lookup_sets_are_generated_and_share_no_box(tmp_path):
    runpy.run_path(str(FOLDER / "generate_lookup.py"))["write"](tmp_path)
    assert all(p.read_bytes() == (FOLDER / p.name).read_bytes() for p in tmp_path.iterdir())
    boxes = re.findall(r"is box (\d+)", "".join(p.read_text() for p in tmp_path.glob("*.jsonl")))
    assert len(set(boxes)) == len(boxes) == 208
