"""Settings from a TOML file and from flags or keywords, and back to TOML."""

import difflib
import logging
import os
import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from pmetal.config.commands import EvalSettings, ServeSettings, TrainingSettings
from pmetal.config.folders import CONFIG_FILE, newest_folder
from pmetal.config.idle import warn_of_idle
from pmetal.config.sections import (
    ObjectiveSettings,
    PromptSettings,
    S,
    Section,
    VisionSettings,
    flag,
)
from pmetal.errors import InputError
from pmetal.objective.presets import PRESETS

logger = logging.getLogger(__name__)

# These say how to start, not what to train, so a run's `config.toml` leaves them out.
_NOT_SAVED = {"output", "resume", "overwrite", "dry_run", "log_metrics", "timeout"}
MAY_BE_PATHS = {
    *("model", "adapter", "draft_model", "reward_model"),
    *("dataset", "eval_dataset", "chat_template", "reward"),
}
ALIASES = {"max_prompt_length": "max_seq_len"}


def resolve(
    kind: type[S], given: Mapping[str, Any], config: os.PathLike[str] | str | None = None
) -> S:
    """`given` overrides the file, which overrides the defaults.

    With `resume` and no file, the file is the run's own. Eval and serve follow their run.
    """
    given = _spell_out(kind, given, "")
    if not config and given.get("resume") and issubclass(kind, TrainingSettings):
        saved = Path(given.get("output") or newest_folder(kind.command)) / CONFIG_FILE
        config = saved if saved.is_file() else None
    saved_values = _spell_out(kind, _read(Path(config)), f" in {config}") if config else {}
    values = _without_overruled_preset(saved_values, given) | given
    if issubclass(kind, EvalSettings | ServeSettings):
        values = _following_the_run(kind, values)
    try:
        settings = kind(**values)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0])) from None
    warn_of_idle(settings)
    return settings


def to_plain(settings: Section) -> dict[str, Any]:
    """Every resolved setting. Rows and functions given in Python have no text, and are named."""
    values = {name: value for name, value in settings if name not in _NOT_SAVED}
    if isinstance(settings, ObjectiveSettings):
        values |= asdict(settings.objective)
    plain = {name: _plain(value) for name, value in values.items() if value is not None}
    return plain | {name: _absolute(plain[name]) for name in plain.keys() & MAY_BE_PATHS}


def _without_overruled_preset(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A run's `config.toml` spells out its preset's parts, which would override another preset."""
    earlier = str(saved.get("algorithm"))
    if earlier not in PRESETS or given.get("algorithm", earlier) == earlier:
        return saved
    parts = asdict(PRESETS[earlier]).items()
    return {name: value for name, value in saved.items() if (name, value) not in parts}


def _following_the_run(kind: type[Section], values: dict[str, Any]) -> dict[str, Any]:
    """Adds how the run loaded and prompted its model: a score under another prompt misleads."""
    named = values.get("adapter") or values.get("model")
    if not isinstance(named, str) or not os.path.isdir(named):  # noqa: PTH112  (never raises)
        return values
    folder = Path(named).resolve()
    path = (folder.parent if folder.name == "best" else folder) / CONFIG_FILE
    saved = _read(path) if path.is_file() else {}
    if "train_mode" not in saved:  # not a run of ours
        return values
    if saved["train_mode"] == "full" and values.get("adapter"):
        if "model" in values:
            raise InputError(f"{named} is a whole model, with no adapter. Give it as --model.")
        logger.info("%s is a whole model, so it is loaded alone, as --model.", named)
        values = values | {"model": named, "adapter": None}
    elif saved["train_mode"] != "full" and not values.get("adapter"):
        raise InputError(f"{named} holds an adapter. Give it as --adapter, in place of --model.")

    names = ["model", *PromptSettings.model_fields, *VisionSettings.model_fields]
    if issubclass(kind, ServeSettings):  # it reads no images, and has its own limit on prompts
        names = [name for name in names if name in kind.model_fields and name != "max_seq_len"]
    if values.keys() & (pair := {"thinking", "reasoning_rewards"}):  # each constrains the other
        names = [name for name in names if name not in pair]
    taken = {name: saved[name] for name in names if name in saved}
    logger.info("Model and prompt settings that are not given come from %s.", path)
    return taken | {"quantise": saved["train_mode"] == "qlora"} | values


def _absolute(value: str | list[str]) -> str | list[str]:
    """So that the saved settings mean the same from any folder. A `:` may follow the path."""
    if isinstance(value, list):
        return [str(_absolute(spec)) if ".py:" in spec else spec for spec in value]
    for path in (value, value.partition(":")[0]):
        if value != "none" and path and os.path.exists(path):  # noqa: PTH110  (never raises)
            return str(Path(path).resolve()) + value[len(path) :]
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        if value and isinstance(value[0], dict):
            return f"<{len(value)} rows given in Python>"
        return [_plain(item) for item in value]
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
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Mend that place.") from None


def _spell_out(kind: type[Section], values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Expands the short forms, and refuses a name that is no setting."""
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
        if isinstance(value, os.PathLike):
            spelled[name] = value = os.fspath(value)
        is_path = name in MAY_BE_PATHS or Path in get_args(known[name].annotation)
        if is_path and isinstance(value, str):
            spelled[name] = value = os.path.expanduser(value)  # noqa: PTH111  (keeps it a string)
        if isinstance(known[name].default, list) and not isinstance(value, list | tuple):
            spelled[name] = [value]
    return spelled


def _explain(error: Mapping[str, Any]) -> str:
    if not error["loc"]:
        return str(error["ctx"]["error"])
    name = flag(str(error["loc"][0]))
    if error["type"] == "missing":
        return f"{name} is required. Give it as a flag, or in a --config file."
    return f"{name} {error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}."
