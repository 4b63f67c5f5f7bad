"""Fingerprints of a run's inputs. Ranks compare them, and so does a run that resumes."""

import hashlib
import importlib.machinery
import sys
from pathlib import Path
from typing import Any

from pmetal.config.sections import RewardSettings, ToolSettings
from pmetal.models import hub
from pmetal.models.chat import Chat
from pmetal.models.record import fingerprint
from pmetal.rewards.tasks.json_schema import read_schema


def digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def of_tokenizer(chat: Chat) -> str:
    return digest(sorted(chat.tokenizer.get_vocab().items()), sorted(chat.stop_ids))


def of_rewards(settings: RewardSettings, tools: ToolSettings) -> dict[str, str]:
    """Fingerprints the reward model and each reward's and tool's file, without running them."""
    given = tools.environment
    factories = given.values() if isinstance(given, dict) else [given]
    specs = (s for s in (*settings.reward, *tools.offered, *factories) if isinstance(s, str))
    places = {spec if spec.endswith(".py") else spec.rpartition(":")[0] for spec in specs} - {""}
    files = filter(None, map(_source_file, sorted(places)))
    found = {file.name: digest(file.read_bytes()) for file in files}
    if settings.json_schema and "json" in settings.built_in_rewards:
        found["--json-schema"] = digest(read_schema(settings.json_schema))
    if settings.judge_rubric and "judge" in settings.built_in_rewards:
        found["--judge-rubric"] = digest(Path(settings.judge_rubric).read_bytes())
    if settings.reward_model:
        found["--reward-model"] = fingerprint(hub.locate(settings.reward_model))
    return found


def _source_file(place: str) -> Path | None:
    if place.endswith(".py"):
        return Path(place).expanduser()
    search, spec = [*sys.path, str(Path.cwd())], None
    for name in place.split("."):  # `importlib.util.find_spec` would import the parent packages
        if not (spec := importlib.machinery.PathFinder.find_spec(name, search)):
            return None
        search = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None
