"""Checkpoints: whole or absent, checked when read, and only the last few kept."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.models.tensors import Tensors, tensor_bytes, tensors_from

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_KEPT = 3
_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: Mapping[str, Any]  # JSON values
    tensors: Mapping[str, Tensors]  # one file each

    def files(self) -> Iterator[tuple[str, bytes]]:
        digests = {}
        for name, tensors in self.tensors.items():
            content = tensor_bytes(tensors)
            digests[name] = _digest(content)
            yield f"{name}.safetensors", content
        digests["state"] = _digest(json.dumps(self.state).encode())
        head = {"format_version": FORMAT_VERSION, "step": self.step, "sha256": digests}
        yield _STATE, json.dumps({**head, "state": self.state}).encode()

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Checkpoint":
        """Raises ValueError or KeyError for a damaged one."""
        saved = json.loads(files[_STATE])
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"The checkpoint has format {saved['format_version']}, and this pmetal reads up to "
                f"{FORMAT_VERSION}. Upgrade pmetal."
            )
        contents = {
            name: files[f"{name}.safetensors"] for name in saved["sha256"].keys() - {"state"}
        }
        for name, content in {**contents, "state": json.dumps(saved["state"]).encode()}.items():
            if _digest(content) != saved["sha256"][name]:
                raise ValueError(f"its {name} has changed since it was written")
        return cls(saved["step"], saved["state"], {n: tensors_from(c) for n, c in contents.items()})


def save_checkpoint(run: Path, checkpoint: Checkpoint) -> None:
    final = run / FOLDER / f"step-{checkpoint.step:06}"
    partial = run / FOLDER / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        for name, content in checkpoint.files():
            write_atomically(partial / name, content)
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    # Any that are later were found damaged, and belong to steps that are being taken again.
    kept = [folder for folder in _newest_first(run) if _step(folder) <= checkpoint.step][:_KEPT]
    for folder in set(_newest_first(run)) - set(kept):
        shutil.rmtree(folder)


def load_checkpoint(run: Path) -> Checkpoint | None:
    """The newest that is whole. None if there is none at all."""
    folders = _newest_first(run)
    for folder in folders:
        try:
            return Checkpoint.from_files({p.name: p.read_bytes() for p in folder.iterdir()})
        except (OSError, ValueError, KeyError, TypeError) as error:
            logger.warning("%s is damaged (%s), so an earlier one is tried.", folder, error)
    if folders:
        raise InputError(
            f"Every checkpoint in {run / FOLDER} is damaged. Go on from the weights alone with "
            f"--adapter {run} and another -o, or start again with --overwrite."
        )
    return None


def _newest_first(run: Path) -> list[Path]:
    folders = [path for path in (run / FOLDER).glob("step-*") if path.name[5:].isdecimal()]
    return sorted(folders, key=_step, reverse=True)


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
