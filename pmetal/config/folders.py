"""Where a run goes when it is not told: ./output/grpo, then grpo-2, grpo-3 and so on."""

import re
from pathlib import Path

CONFIG_FILE = "config.toml"
_PARENT = Path("output")


def newest_folder(command: str) -> Path:
    return _folder(command, max(_taken(command), default=1))


def next_folder(command: str) -> Path:
    return _folder(command, max(_taken(command), default=0) + 1)


def _folder(command: str, number: int) -> Path:
    return _PARENT / (command if number == 1 else f"{command}-{number}")


def _taken(command: str) -> list[int]:
    used = (path for path in _PARENT.glob(f"{command}*") if path.is_file() or any(path.iterdir()))
    names = (re.fullmatch(rf"{command}(?:-(\d+))?", path.name) for path in used)
    return [int(name[1] or 1) for name in names if name]
