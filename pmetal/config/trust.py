"""Keeps a stranger's run from taking the user's key, or from running code that it brought along.

A run's config.toml may name a URL that a key is sent to, or a Python file in the run's own folder.
Such a value counts only if the user has given it before, by a flag or a config file of their own.
"""

import contextlib
import hashlib
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pmetal.config.sections import flag
from pmetal.errors import InputError
from pmetal.files import cache_folder

KEY_VARIABLES = {"judge_url": "PMETAL_JUDGE_API_KEY", "task_url": "ENVIRONMENT_API_KEY"}
_CODE = ("reward", "tools", "environment")


def remember(values: Mapping[str, Any]) -> None:
    """Notes the URLs and files among the values that the user chose."""
    for _, _, target in _targets(values):
        with contextlib.suppress(OSError):  # then a resume has to name it again
            _note(target).parent.mkdir(parents=True, exist_ok=True)
            _note(target).touch()


def check_known(values: Mapping[str, Any], config: Path) -> None:
    """Raises if `values`, which a run's `config` supplied, ask for more than the user has."""
    for name, value, target in _targets(values):
        if isinstance(target, Path):
            is_risky, act = target.is_relative_to(config.parent.resolve()), "run that folder's code"
        else:
            variable = KEY_VARIABLES[name]
            is_risky, act = bool(os.environ.get(variable)), f"send your {variable} there"
        if is_risky and not _note(target).exists():
            raise InputError(
                f"{config} names {value}, which you have not used on this machine, and the run "
                f"would {act}. If you trust it, add: {shlex.join([flag(name), value])}"
            )


def _targets(values: Mapping[str, Any]) -> Iterator[tuple[str, str, str | Path]]:
    """Yields each setting's name and value, with the URL or the Python file that it stands for."""
    for name in (*KEY_VARIABLES, *_CODE):
        given = values.get(name)
        given = list(given.values()) if isinstance(given, dict) else given
        for value in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(value, str | Path):
                continue
            if name in KEY_VARIABLES:
                yield name, str(value), str(value)
                continue
            where = os.path.expanduser(str(value).partition(":")[0])  # noqa: PTH111  (never raises)
            # A module is looked for in the working directory too.
            package = where.partition(".")[0]
            places = [where] if where.endswith(".py") else [package, f"{package}.py"]
            for place in filter(os.path.exists, places):
                yield name, str(value), Path(place).resolve()


def _note(target: str | Path) -> Path:
    return cache_folder() / "given" / hashlib.sha256(os.fsencode(target)).hexdigest()
