"""Gives a command the settings that an adapter or model was trained with, as its defaults.

A model that is measured, served or trained further under another prompt gives misleading results.
The record may be a stranger's, so nothing is inherited that runs code or calls a URL.
"""

import itertools
import json
import logging
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmetal.config.commands import ModelCommandSettings
from pmetal.config.sections import DataSettings, RewardChoice, Section, flag
from pmetal.errors import InputError

if TYPE_CHECKING:
    from pmetal.models.record import TrainingRecord

logger = logging.getLogger(__name__)

Values = dict[str, Any]

EVAL_SPLITS = ("test", "validation")
_SAFE_REWARDS = ("accuracy", "exact", "json", "format", "repetition")
_LIMITS = ("max_seq_len", "max_completion_length")


def inherit(kind: type[Section], values: Values) -> tuple[Values, Values]:
    """Returns the user's `values`, and the defaults from the record of --adapter or --model."""
    if not issubclass(kind, ModelCommandSettings):
        return values, {}
    adapters = values.get("adapter") or []
    adapters = adapters if isinstance(adapters, list) else [adapters]
    records = {str(name): find_record(name) for name in adapters or [values.get("model")]}
    if not (known := {name: record for name, record in records.items() if record}):
        return values, {}
    for name, record in known.items():
        if record.is_whole_model and adapters:
            if "model" in values or len(adapters) > 1:
                raise InputError(f"{name} is a whole model, with no adapter. Give it as --model.")
            logger.info("%s is a whole model, so it is loaded alone, as --model.", name)
            values = {key: x for key, x in values.items() if key != "adapter"} | {"model": name}
        elif not record.is_whole_model and not adapters:
            raise InputError(f"{name} holds an adapter. Give it as --adapter, in place of --model.")

    first, *others = known
    defaults = _defaults(kind, known[first], values)
    for other in others:
        theirs = _defaults(kind, known[other], values)
        defaults |= {
            name: max(defaults[name], theirs.pop(name)) for name in _LIMITS if name in theirs
        }
        _check_alike(
            first,
            other,
            _prompt(known[first], values) | defaults,
            _prompt(known[other], values) | theirs,
        )
    logger.info("Settings that are not given are those that %s was trained with.", first)
    return values, defaults


def with_run(values: Values, run: str) -> Values:
    """Adds a command's RUN to the user's `values`: as --adapter if it holds one, or as --model."""
    from pmetal.models.adapter import CONFIG_FILE  # which is too slow to import for --help

    folder = Path(os.path.expanduser(run))  # noqa: PTH111  (never raises)
    record = find_record(folder)
    has_adapter = os.path.isfile(folder / CONFIG_FILE)  # noqa: PTH113  (never raises)
    name = "adapter" if (not record.is_whole_model if record else has_adapter) else "model"
    if name in values:
        raise InputError(f"{run} and {flag(name)} both name the {name}. Drop one of them.")
    return values | {name: run}


def find_record(folder: Any) -> "TrainingRecord | None":
    """None unless `folder` holds weights that pmetal trained."""
    if not isinstance(folder, str | Path) or not os.path.isdir(folder):  # noqa: PTH112  (never raises)
        return None
    from pmetal.models.record import read_record  # which is too slow to import for --help

    return read_record(Path(folder))


def _defaults(kind: type[ModelCommandSettings], record: "TrainingRecord", values: Values) -> Values:
    defaults: Values = {
        "model": record.model,
        "system_prompt": record.system_prompt,
        "chat_template": "none" if record.is_raw else None,
        "quantise": record.quantise,
        "train_mode": "qlora" if record.quantise else "lora",
        "vlm": record.vlm,
        "max_image_size": record.max_image_size,
    }
    if not values.keys() & {"thinking", "reasoning_rewards"}:  # each constrains the other
        defaults["thinking"] = record.thinking or None
        defaults["reasoning_rewards"] = record.reasoning_rewards
    if kind.command == "chat":  # a person's messages may need more room than the task did
        usual = kind.model_fields
        defaults |= {name: max(getattr(record, name), usual[name].default) for name in _LIMITS}
        _refuse_without_tools(kind, record, values)
    elif kind.command != "serve":  # a server's limits are on its clients' requests
        defaults |= {name: getattr(record, name) for name in _LIMITS}
        defaults |= _columns(kind, record, values)
    if kind.command == "eval":
        _refuse_without_tools(kind, record, values)
        defaults |= _rewards(record, values)
    defaults |= _reward_options(record, values.get("reward") or defaults.get("reward", []))
    return {
        name: x for name, x in defaults.items() if name in kind.model_fields.keys() - values.keys()
    }


def _columns(kind: type[ModelCommandSettings], record: "TrainingRecord", values: Values) -> Values:
    """The columns that the run named, where this dataset has them too."""
    named = {"prompt_column": record.prompt_column, "response_column": record.response_column}
    if not any(named.values()) or not values.get("dataset"):
        return dict.fromkeys(named)
    from pmetal.data.columns import plain_name
    from pmetal.data.sources import open_source

    own = {name: x for name, x in values.items() if name in DataSettings.model_fields}
    splits = EVAL_SPLITS if kind.command == "eval" else ("train",)
    settings = DataSettings.model_construct(None, **{"split": ""} | named | own)
    rows = (
        row for _, row, _ in open_source(settings, None, splits).entries if isinstance(row, dict)
    )
    present = set(map(plain_name, next(rows, {})))
    return {
        name: column
        if column and present & {plain_name(column), plain_name(column.split(".")[0])}
        else None
        for name, column in named.items()
    }


def _refuse_without_tools(
    kind: type[ModelCommandSettings], record: "TrainingRecord", values: Values
) -> None:
    if record.tool_flags and not any(map(values.get, ("tools", "environment", "task_url"))):
        has_own = values.get("reward") or values.get("reward_model") or kind.command == "chat"
        flags = shlex.join([*record.tool_flags, *(() if has_own else record.task_flags)])
        raise InputError(
            f"The run was trained with tools, which are code, and {kind.command} never takes code "
            f"from a run. To do without them, give --tools none. If you trust them, "
            f"add: {flags}"
        )


def _rewards(record: "TrainingRecord", values: Values) -> Values:
    """The run's built-in rewards. Only the user can ask for one that runs code or calls a URL."""
    if values.get("task_url"):
        return {"task_seeds": record.task_seeds}
    if values.get("reward") or values.get("reward_model"):
        return {}
    flags = record.task_flags
    specs = [spec for name, spec in itertools.pairwise(flags) if name == "--reward"]
    safe = [spec for spec in specs if spec.partition("@")[0] in _SAFE_REWARDS and ":" not in spec]
    has_measure = any(spec.startswith(("accuracy", "exact", "json")) for spec in safe)
    has_measure |= bool(record.instruction) and not specs  # the default, beside a reward model
    if len(flags) > 2 * len(safe):
        if not has_measure:
            raise InputError(
                "The run was trained on rewards that run code or call a URL, which eval never "
                f"takes from a run. If you trust them, add: {shlex.join(flags)}"
            )
        logger.info("Only built-in rewards are taken from the run. For all: %s", shlex.join(flags))
    return {"reward": safe}


def _reward_options(record: "TrainingRecord", rewards: list[Any]) -> Values:
    """How the run graded, for those of its rewards that are used again."""
    names = RewardChoice.model_construct(reward=rewards).built_in_rewards
    schema = record.json_schema if "json" in names else None
    return {
        "gold_list": record.gold_list if "exact" in names else None,
        "json_schema": json.dumps(schema, ensure_ascii=False) if schema else None,
    }


def _prompt(record: "TrainingRecord", values: Values) -> Values:
    """The parts of the prompt that only a record has, by the flag that overrides each."""
    parts: Values = {}
    if "system_prompt" not in values:
        parts["system-prompt"] = record.instruction
    if "chat_template" not in values and record.template:
        parts["chat-template"] = record.template
    return parts


def _check_alike(first: str, second: str, ours: Values, theirs: Values) -> None:
    for name in ours.keys() & theirs.keys():
        if ours[name] != theirs[name]:
            raise InputError(
                f"{first} and {second} were trained with different {flag(name)}. Give that flag, "
                "to measure both under it, or evaluate each alone."
            )
