"""Writes checkpoints atomically, verifies them on reading, and keeps the newest three.

A checkpoint is a folder such as checkpoints/step-000050/, which holds:

    weights.safetensors             the trained weights, in float32
    m.safetensors, v.safetensors    AdamW's moments
    reference.safetensors           the starting --adapter, if there was one
    state.json                      `format_version`, `step`, `state` (a `SavedState`), and the
                                    `sha256` of `state` and of each file above

A newer format is refused. `commands/migration.py` lets a run of format 1 resume.
"""

import hashlib
import json
import logging
import shutil
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from pmetal.checkpoints.state import SavedState
from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.models.adapter import Adapter
from pmetal.models.record import FORMAT_VERSION
from pmetal.models.tensors import Tensors, write_tensors

logger = logging.getLogger(__name__)

FOLDER = "checkpoints"
_KEPT = 3
_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: SavedState
    tensors: Mapping[str, Tensors]  # one file each

    @property
    def initial_adapter(self) -> Adapter | None:
        """The checkpoint's own copy of the --adapter that the run started from, if any."""
        weights, scale = self.tensors.get("reference"), self.state.lora_scale
        return Adapter(weights, scale) if weights and scale else None


def save_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    final, partial = _folder(run, checkpoint.step), run / FOLDER / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        digests = {}
        for name, tensors in checkpoint.tensors.items():
            write_tensors(partial / f"{name}.safetensors", tensors)
            digests[name] = _file_digest(partial / f"{name}.safetensors")
        _write_state(partial, checkpoint, digests)
        # A checkpoint of this step or a later one was found damaged, and is being replaced.
        for folder in _newest_first(run):
            if _step(folder) >= checkpoint.step:
                shutil.rmtree(folder)
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for folder in _newest_first(run)[_KEPT:]:
        shutil.rmtree(folder)


def amend_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    """Rewrites only the state of a saved checkpoint, after an evaluation has changed it."""
    folder = _folder(run, checkpoint.step)
    _write_state(folder, checkpoint, json.loads((folder / _STATE).read_bytes())["sha256"])


def load_checkpoint(run: Path) -> Checkpoint | None:
    """Reads the newest checkpoint that is not damaged, if any. Its tensors load lazily."""
    folders = _newest_first(run)
    for folder in folders:
        try:
            return _read(folder)
        except (OSError, ValueError, KeyError, TypeError) as error:
            logger.warning("%s is damaged, and is passed over: %s", folder, error)
    if folders:
        raise InputError(
            f"Every checkpoint in {run / FOLDER} is damaged. Give the run as --adapter (or, if "
            "it trained every weight, as --model) with another -o, or start again with --overwrite."
        )
    return None


def newest_step(run: Path) -> int:
    return max(map(_step, _newest_first(run)), default=0)


def _write_state(folder: Path, checkpoint: Checkpoint, digests: Mapping[str, str]) -> None:
    head = {"format_version": FORMAT_VERSION, "step": checkpoint.step}
    state = checkpoint.state.model_dump(mode="json", by_alias=True)
    sha256 = {**digests, "state": _state_digest(state)}
    text = json.dumps({**head, "sha256": sha256, "state": state})
    write_atomically(folder / _STATE, text + "\n")


def _read(folder: Path) -> Checkpoint:
    saved = json.loads((folder / _STATE).read_bytes())
    if saved["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format {saved['format_version']}, and this pmetal reads up to "
            f"{FORMAT_VERSION}. Upgrade pmetal."
        )
    files = {name: folder / f"{name}.safetensors" for name in saved["sha256"] if name != "state"}
    for name, file in files.items():
        if _file_digest(file) != saved["sha256"][name]:
            raise ValueError(f"{file.name} has changed since it was written")
    is_whole = files.keys() >= {"weights", "m", "v"} and saved["step"] == _step(folder)
    if not is_whole or _state_digest(saved["state"]) != saved["sha256"]["state"]:
        raise ValueError(f"{_STATE} has changed since it was written")
    tensors = {name: typing.cast(Tensors, mx.load(str(file))) for name, file in files.items()}
    return Checkpoint(saved["step"], SavedState(**saved["state"]), tensors)


def _folder(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:06}"


def _newest_first(run: Path) -> list[Path]:
    folders = [path for path in (run / FOLDER).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(folders, key=_step, reverse=True)


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state_digest(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
