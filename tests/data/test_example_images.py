import runpy
from collections import Counter
from pathlib import Path

import numpy as np

from pmetal.data.images import read_image

FOLDER = Path(__file__).parents[2] / "datasets"
NAMES = ("vlm_reasoning.jsonl", "vlm_reasoning_test.jsonl")


def test_the_committed_images_match_the_generator_and_are_all_different(load, tmp_path):
    runpy.run_path(str(FOLDER / "generate_images.py"))["write"](tmp_path)
    assert all((tmp_path / name).read_bytes() == (FOLDER / name).read_bytes() for name in NAMES)
    ours, theirs = (
        [read_image(p.images[0]).tobytes() for name in NAMES for p in load(folder / name).problems]
        for folder in (tmp_path, FOLDER)
    )
    assert ours == theirs
    assert len(set(ours)) == 72


def test_the_answer_is_the_third_bars_colour_and_all_colours_are_equally_common(load):
    colours = runpy.run_path(str(FOLDER / "generate_images.py"))["COLOURS"]
    for name in NAMES:
        problems = load(FOLDER / name).problems
        assert set(Counter(problem.gold for problem in problems).values()) == {len(problems) / 4}
        for problem in problems:
            line = np.asarray(read_image(problem.images[0]))[205]  # crosses every bar
            bars = list(dict.fromkeys(f"#{x.tobytes().hex()}" for x in line if x.min() < 255))
            assert bars[2] == colours[problem.gold]
