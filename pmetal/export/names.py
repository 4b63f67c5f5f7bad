"""Replaces the user's paths and addresses with names, since an export may be published."""

from pathlib import Path

from pmetal.models.hub import is_hub_id
from pmetal.models.record import TrainingRecord

_ADDRESS = "URL"


def public_record(record: TrainingRecord) -> TrainingRecord:
    details = dict(record.details)
    if "dataset" in details:
        details["dataset"] = public_name(str(details["dataset"]))
    changes = {
        "model": public_name(record.model),
        "details": details,
        "problem_hashes": None,  # they would let anyone test a guess at a private prompt
        "task_flags": _public_flags(record.task_flags),
        "tool_flags": _public_flags(record.tool_flags),
    }
    return record.model_copy(update=changes)


def public_name(name: str) -> str:
    """A Hub id stays whole, a path gives its last part, and an address gives a placeholder."""
    if "://" in name:
        return _ADDRESS
    return name if is_on_hub(name) else Path(name).name or Path(name).resolve().name


def is_on_hub(name: str) -> bool:
    return "/" in name and is_hub_id(name) and not Path(name).exists()


def _public_flags(words: list[str]) -> list[str]:
    return list(map(_public_value, ["", *words], words))


def _public_value(flag: str, value: str) -> str:
    """Any flag's value may be a path, except for a template, which is text."""
    if flag.startswith("--") and flag.endswith("-url"):
        return _ADDRESS
    return value if flag == "--reward-model-template" else public_name(value)
