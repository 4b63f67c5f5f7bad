"""Names the folder of a run that has no -o: ./output/grpo, then grpo-2, grpo-3 and so on."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

CONFIG_FILE = "config.toml"
_PARENT = Path("output")


def newest_folder(command: str) -> Path:
    return _folder(command, max(_taken(command), default=1))


def free_folders(command: str) -> Iterator[Path]:
    """Yields unused names endlessly, since another run may take one at the same moment."""
    first = max(_taken(command), default=0) + 1
    return (_folder(command, number) for number in itertools.count(first))


def _folder(command: str, number: int) -> Path:
    return _PARENT / (command if number == 1 else f"{command}-{number}")


def _taken(command: str) -> list[int]:
    """The numbers in use. A folder with only a lock file has no run yet, and does not count."""
    used = (p for p in _PARENT.glob(f"{command}*") if not p.is_dir() or any(p.glob("[!.]*")))
    names = (re.fullmatch(rf"{command}(?:-(\d+))?", path.name) for path in used)
    return [int(name[1] or 1) for name in names if name]
