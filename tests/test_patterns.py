import importlib
import re
from pathlib import Path

import pmetal

ROOT = Path(pmetal.__file__).parent
POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")


def test_no_pattern_repeats_a_group_possessively():
    """Python 3.11.2, which is Debian 12's, matches `(...)*+` wrongly. `(?>(...)*)` is sound."""
    files = [file for file in ROOT.rglob("*.py") if "re.compile" in file.read_text("utf-8")]
    names = [".".join(file.relative_to(ROOT.parent).with_suffix("").parts) for file in files]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    patterns = [str(value.pattern) for value in values if isinstance(value, re.Pattern)]
    assert patterns
    assert not [pattern for pattern in patterns if POSSESSIVE_GROUP.search(pattern)]
