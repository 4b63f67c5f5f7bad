"""Writes the lookup task beside this file: `python datasets/generate_lookup.py [FOLDER]`.

Each box has one of eight colours, which only the table tells. The three sets share no box, and
have each colour equally often. So without the tool, the best that can be done is one in eight.

The traces show the form of a call, but half of them guess without one. A model that imitates them
has yet to learn that the call pays.
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

COLOURS = ("red", "green", "blue", "yellow", "black", "white", "pink", "brown")
SIZES = {"lookup_traces": 48, "lookup": 96, "lookup_test": 64}


def question(box: int) -> str:
    return f"What colour is box {box}?"


def trace(box: int, colour: str, guess: str | None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"box": box}}}
    looking = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": colour},
    ]
    asked = {"role": "user", "content": question(box)}
    answered = {"role": "assistant", "content": guess or colour}
    return {"messages": [asked, *([] if guess else looking), answered]}


def write(folder: Path) -> None:
    rng, table = Random(0), {}
    unused = rng.sample(range(100, 1000), sum(SIZES.values()))
    for name, size in SIZES.items():
        colours = rng.sample(COLOURS * (size // len(COLOURS)), size)
        boxes = {unused.pop(): colour for colour in colours}
        table |= boxes
        rows = [
            trace(box, colour, rng.choice(COLOURS) if number % 2 else None)
            if name == "lookup_traces"
            else {"question": question(box), "answer": colour}
            for number, (box, colour) in enumerate(boxes.items())
        ]
        (folder / f"{name}.jsonl").write_bytes("".join(json.dumps(r) + "\n" for r in rows).encode())
    listed = json.dumps(dict(sorted(table.items())), indent=0) + "\n"
    (folder / "lookup_table.json").write_bytes(listed.encode())


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
