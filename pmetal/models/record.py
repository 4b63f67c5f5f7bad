"""The record of how an adapter or model was trained. It goes with every copy of the weights.

It holds only values. Reading it runs no code and calls no URL, so it may come from a stranger.
"""

import datetime
import hashlib
import json
import tomllib
from pathlib import Path
from typing import Any, Literal

import jinja2
from pydantic import BaseModel, ConfigDict, ValidationError

from pmetal.config.folders import CONFIG_FILE
from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.models import hub
from pmetal.models.chat import ASK_FOR_BOX
from pmetal.models.template import read_source

RECORD_FILE = "training.json"
FORMAT_VERSION = 2  # of a run's files: this record, and the checkpoints


class TrainingRecord(BaseModel):
    """How weights were trained. A field that is also a setting has that setting's name."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    format_version: int = FORMAT_VERSION
    model: str  # the base model's Hub id or folder
    model_fingerprint: str | None = None
    is_whole_model: bool = False  # the folder has all the weights: a full run, or a fused export
    quantise: bool = False  # the base was quantised to 4 bits as it loaded
    # The prompt.
    system_prompt: str | None = None
    instruction: str = ""  # what the rewards asked of a reply: a box, or a task's labels or form
    thinking: bool = False
    reasoning_rewards: bool = False
    is_raw: bool = False  # --chat-template none
    template: str | dict[str, str] | None = None  # its text; None for the model's own
    date: datetime.date | None = None  # that the template saw
    max_seq_len: int = 2048
    max_completion_length: int = 1024
    vlm: bool = False
    max_image_size: int = 336
    # The task.
    prompt_column: str | None = None
    response_column: str | None = None
    gold_list: Literal["any", "all"] | None = None
    json_schema: dict[str, Any] | None = None  # the schema itself, since a path is never followed
    task_seeds: str = "0:1000"
    problem_hashes: str | None = None  # of the prompts that were trained on, in base64
    task_flags: list[str] = []  # --reward, and the flags that name what it runs or calls, as typed
    tool_flags: list[str] = []  # the --tools and --environment flags
    tools: list[dict[str, Any]] = []  # their schemas, if every prompt offered the same
    details: dict[str, str | int | float | bool] = {}  # other settings, for the model card


_DETAILS = (
    *("dataset", "algorithm", "train_mode", "lora_r", "lora_alpha", "learning_rate", "beta"),
    *("prompts_per_step", "num_generations", "temperature", "epochs", "max_steps", "seed"),
)
_TASK_FLAGS = (
    *("reward_model", "reward_model_template", "task_url", "task_env"),
    *("database_dir", "judge_url", "judge_model", "judge_rubric"),
)


def record_of(settings: dict[str, Any], **resolved: Any) -> TrainingRecord:
    """Makes a record from the settings in a run's config.toml, and the `resolved` fields."""
    flags = [word for spec in settings.get("reward", ()) for word in ("--reward", spec)]
    for name in filter(settings.get, _TASK_FLAGS):
        flags += ["--" + name.replace("_", "-"), settings[name]]
    environment = settings.get("environment", {})
    factories = environment.values() if isinstance(environment, dict) else [environment]
    tool_flags = [("--tools", spec) for spec in settings.get("tools", ()) if spec != "none"]
    tool_flags += [("--environment", spec) for spec in factories]
    derived = {
        "tool_flags": [word for pair in tool_flags for word in pair],
        "tools": [],
        "json_schema": None,  # the setting is a path, so the caller passes the content
        "is_whole_model": settings["train_mode"] == "full",
        "quantise": settings["train_mode"] == "qlora",
        "thinking": bool(settings.get("thinking") or settings.get("reasoning_rewards")),
        "is_raw": settings.get("chat_template") == "none",
        "task_flags": flags + ["--reward-messages"] * bool(settings.get("reward_messages")),
        "details": {name: settings[name] for name in _DETAILS if name in settings},
    }
    return TrainingRecord(**settings | derived | resolved)


def write_record(folder: Path, record: TrainingRecord) -> None:
    write_atomically(folder / RECORD_FILE, record.model_dump_json(indent=2) + "\n")


def read_record(folder: Path) -> TrainingRecord | None:
    """Reads the folder's record. Returns None for weights that pmetal did not train."""
    try:
        if not (saved := hub.read_optional(folder, RECORD_FILE)):
            return _from_format_1(folder.resolve())
        if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer pmetal. Upgrade pmetal.")
        return TrainingRecord(**saved)
    except (OSError, ValueError, TypeError) as error:
        cause = error.errors()[0] if isinstance(error, ValidationError) else error
        raise InputError(
            f"The record of how {folder} was trained is damaged ({cause!s:.200}). Copy it again."
        ) from None


def fingerprint(folder: Path) -> str:
    """Identifies a model by its config, and by each weight file's size and 64 samples of it."""
    digest = hashlib.sha256(json.dumps(hub.read_config(folder), sort_keys=True).encode())
    for path in hub.weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(str(size).encode() + file.read(4096))
    return digest.hexdigest()[:16]


def check_base(record: TrainingRecord, folder: Path) -> None:
    """Refuses a base model that is not the one on which the adapter was trained."""
    if record.model_fingerprint not in (None, fingerprint(folder)):
        raise InputError(
            f"{record.model} has changed since the adapter was trained on it. Restore it, or name "
            "the base to use with --model."
        )


def _from_format_1(folder: Path) -> TrainingRecord | None:
    """A run of format 1 has no record, so one is made from its config.toml and its other files."""
    run = folder.parent if folder.name == "best" else folder
    if not (run / CONFIG_FILE).is_file():
        return None
    settings = tomllib.loads((run / CONFIG_FILE).read_text(encoding="utf-8-sig"))
    if "train_mode" not in settings:
        return None
    template = None
    if (path := settings.get("chat_template", "none")) != "none":
        template = read_source(path)
        if not _is_chat_template(template):  # a stranger's run could name any of the user's files
            raise InputError(f"{run} names {path} as its chat template, and that is none.")
    # Rows with a gold answer were asked for a box, whatever the reward.
    log, first = run / "completions.jsonl", b""
    if log.is_file():
        with log.open("rb") as file:
            first = file.readline()
    asked = not first or json.dumps(ASK_FOR_BOX)[1:-1].encode() in first
    states = sorted(run.glob("checkpoints/step-*/state.json"))
    return record_of(
        settings,
        template=template,
        instruction=ASK_FOR_BOX if asked else "",
        model_fingerprint=hub.read_config(states[-1].parent, "state.json")
        .get("state", {})
        .get("model")
        if states
        else None,
    )


def _is_chat_template(text: str) -> bool:
    tokens = jinja2.Environment().lex(text)
    try:
        return any(kind == "name" and value == "messages" for _, kind, value in tokens)
    except jinja2.TemplateError:
        return False
