"""Makes settings from flags, keywords and a TOML file, and turns them back into plain values."""

import difflib
import logging
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from pmetal.config import trust
from pmetal.config.commands import TrainingSettings
from pmetal.config.folders import CONFIG_FILE, newest_folder
from pmetal.config.idle import warn_of_idle
from pmetal.config.sections import (
    ObjectiveSettings,
    S,
    Section,
    flag,
)
from pmetal.errors import InputError
from pmetal.objective.presets import PRESETS

logger = logging.getLogger(__name__)

# These say how to start, not what to train, so a run's `config.toml` leaves them out.
_NOT_SAVED = {
    "output",
    "resume",
    "overwrite",
    "dry_run",
    "log_metrics",
    "timeout",
    "trust_remote_code",
}
MAY_BE_PATHS = {
    *("model", "adapter", "draft_model", "reward_model", "teacher"),
    *("dataset", "eval_dataset", "chat_template", "reward", "tools", "environment"),
    *("json_schema", "database_dir", "judge_rubric"),
}
ALIASES = {"max_prompt_length": "max_seq_len", "environment_factory": "environment"}

# Takes the values that the user chose. Returns them, and the defaults that an adapter supplies.
Inherit = Callable[[type[Any], dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


def resolve(
    kind: type[S],
    given: Mapping[str, Any],
    config: os.PathLike[str] | str | None = None,
    inherit: Inherit | None = None,
) -> S:
    """Makes a command's settings. `given` overrides the `config` file, which overrides the rest.

    Below both, a resumed run has its own config.toml, and a new one what `inherit` takes from a
    trained adapter.
    """
    values = given = _spell_out(kind, given, "")
    is_a_runs = bool(config and Path(config).with_name("metrics.jsonl").exists())
    if config:
        values = _over(kind, given, Path(config), is_a_runs)
    resumed = None
    if values.get("resume") and issubclass(kind, TrainingSettings):
        resumed = Path(str(values.get("output") or newest_folder(kind.command))) / CONFIG_FILE
    chosen = given if is_a_runs else values
    inherited: dict[str, Any] = {}
    if resumed and resumed.is_file():
        values = _over(kind, values, resumed, is_a_runs=True)
    trust.remember(chosen)
    if inherit and not (resumed and resumed.is_file()):
        values, inherited = inherit(kind, values)
    if resumed and "model" not in values | inherited:
        raise InputError(_cannot_resume(resumed))
    try:
        settings = kind(**inherited | values)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None
    settings.model_fields_set.difference_update(inherited.keys() - values.keys())
    warn_of_idle(settings)
    return settings


def _over(
    kind: type[Section], given: dict[str, Any], config: Path, is_a_runs: bool
) -> dict[str, Any]:
    """Adds the settings of a file, which may be a stranger's, where `given` has none."""
    saved = _spell_out(kind, _read(config), f" in {config}")
    if saved.pop("trust_remote_code", False) and not given.get("trust_remote_code"):
        logger.warning("trust_remote_code in %s is ignored. Pass --trust-remote-code.", config)
    if is_a_runs:
        trust.check_known({name: x for name, x in saved.items() if name not in given}, config)
    return _without_overruled_preset(saved, given) | given


def _cannot_resume(config: Path) -> str:
    if config.is_file():
        return f"{config} is empty or names no model. Resume with the run's original flags."
    cause = f"it has no {CONFIG_FILE}" if config.parent.is_dir() else "there is no such folder"
    return f"Cannot resume {config.parent}: {cause}. Name the run's folder with -o."


def to_plain(settings: Section) -> dict[str, Any]:
    """The settings as config.toml stores them. Rows and functions from Python are only named."""
    values = {name: value for name, value in settings if name not in _NOT_SAVED}
    if isinstance(settings, ObjectiveSettings):
        values |= asdict(settings.objective)
    plain = {name: _plain(value) for name, value in values.items() if value is not None}
    return plain | {name: _absolute(plain[name]) for name in plain.keys() & MAY_BE_PATHS}


def _without_overruled_preset(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Drops the saved values that came from the old preset, when another algorithm is chosen."""
    earlier = str(saved.get("algorithm"))
    if earlier not in PRESETS or given.get("algorithm", earlier) == earlier:
        return saved
    parts = asdict(PRESETS[earlier]).items()
    return {name: value for name, value in saved.items() if (name, value) not in parts}


def _absolute(value: Any) -> Any:
    """Makes a path absolute, so that it means the same from any folder. A `:` may follow it."""
    if isinstance(value, list):
        return [_absolute(spec) if ".py:" in f"{spec}:" else spec for spec in value]
    if isinstance(value, dict):
        return {name: _absolute(spec) for name, spec in value.items()}
    for path in (value, value.partition(":")[0]):
        if value != "none" and path and os.path.exists(path):  # noqa: PTH110  (never raises)
            return str(Path(path).resolve()) + value[len(path) :]
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return f"<{len(value)} rows given in Python>"
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if callable(value):
        name = getattr(value, "__qualname__", type(value).__name__)
        return f"{getattr(value, '__module__', '')}:{name}"
    return str(value) if isinstance(value, Path) else value


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Fix that line.") from None


def _spell_out(kind: type[Section], values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Expands aliases, ~ and single values for lists. Refuses a name that is not a setting."""
    known = kind.model_fields
    spelled = {ALIASES.get(name, name): value for name, value in values.items()}
    if "algorithm" in known and spelled.pop("dapo", False):
        chosen = spelled.setdefault("algorithm", "dapo")
        if chosen != "dapo":
            raise InputError(f"--dapo contradicts --algorithm {chosen}{where}. Drop one of them.")
    for name, value in spelled.items():
        if name not in known:
            near = difflib.get_close_matches(name.replace("-", "_"), known, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else "See --help for the names."
            raise InputError(f"Unknown setting {name!r}{where}. {advice}")
        annotation = known[name].annotation
        is_path = name in MAY_BE_PATHS or Path in get_args(annotation)
        if not isinstance(known[name].default, list):
            spelled[name] = _expanded(value) if is_path or isinstance(value, os.PathLike) else value
        else:
            items = value if isinstance(value, list | tuple) else [] if value is None else [value]
            spelled[name] = [_expanded(item) if is_path else item for item in items]
    return spelled


def _expanded(value: Any) -> Any:
    """A path as a string, with ~ expanded. Rows and functions stay as they are."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _explain(error: Mapping[str, Any]) -> str:
    if not error["loc"]:
        return str(error["ctx"]["error"])
    name = flag(str(error["loc"][0]))
    if error["type"] == "missing":
        return f"{name} is required. Give it as a flag, or in a --config file."
    return f"{name} {error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}."
