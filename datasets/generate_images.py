"""Writes the vision sets beside this file: `python datasets/generate_images.py [FOLDER]`.

Every row asks the same question, and each of four colours is the answer equally often. So without
the image, the best that can be done is one in four.
"""

import json
import sys
from itertools import permutations
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

COLOURS = {"red": "#dc2828", "green": "#28a03c", "blue": "#2850dc", "yellow": "#ffe600"}
SIDE, FLOOR = 224, 212  # pixels

Chart = list[tuple[str, int]]  # each bar's colour and height, from the left


def charts(rng: Random, count: int) -> list[Chart]:
    """In fours that share their heights and rotate their colours. No other four has that shape."""
    made = []
    for ranks in rng.sample(list(permutations(range(4))), count // 4):
        heights = [35 + 48 * rank + rng.randint(-10, 10) for rank in ranks]
        colours = rng.sample(list(COLOURS), 4)
        made += [list(zip(colours[n:] + colours[:n], heights, strict=True)) for n in range(4)]
    return made


def draw(chart: Chart) -> Image.Image:
    image = Image.new("P", (SIDE, SIDE), "white")
    for number, (colour, height) in enumerate(chart):
        left = 18 + 50 * number
        ImageDraw.Draw(image).rectangle((left, FLOOR - height, left + 36, FLOOR), COLOURS[colour])
    return image


def row(chart: Chart, image: str) -> dict[str, str]:
    colours = [colour for colour, _ in chart]
    return {
        "problem": "What colour is the third bar from the left?",
        "image": image,
        "thinking": f"From the left, the bars are {', '.join(colours)}.",
        "solution": colours[2],
    }


def write(folder: Path) -> None:
    (folder / "charts").mkdir(exist_ok=True)
    train, test = 32, 40
    lines = []
    for number, chart in enumerate(charts(Random(0), train + test)):
        name = f"charts/{number:02}.png"
        draw(chart).save(folder / name, optimize=True)
        lines.append(json.dumps(row(chart, name)) + "\n")
    (folder / "vlm_reasoning.jsonl").write_bytes("".join(lines[:train]).encode())
    (folder / "vlm_reasoning_test.jsonl").write_bytes("".join(lines[train:]).encode())


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
