"""The tool of the lookup task. The model chooses its argument, so it only reads a table."""

import json
from pathlib import Path

_COLOURS = json.loads((Path(__file__).parents[1] / "datasets/lookup_table.json").read_text())


def lookup(box: int):
    """Gives a box's colour.

    Args:
        box: Its number.
    """
    if str(box) not in _COLOURS:
        raise ValueError("There is no such box.")
    return _COLOURS[str(box)]
