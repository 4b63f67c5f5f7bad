"""Chooses a run's folder and locks it, so that no run can harm another."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import psutil

from pmetal.checkpoints import store
from pmetal.config.folders import CONFIG_FILE, free_folders, newest_folder
from pmetal.config.sections import RunSettings
from pmetal.errors import InputError, RunError
from pmetal.models import adapter
from pmetal.models.files import companion_files
from pmetal.models.record import RECORD_FILE
from pmetal.reporting.logs import COMPLETIONS, METRICS

logger = logging.getLogger(__name__)

SUMMARY_FILE = "summary.json"
BEST_FOLDER = "best"
MODEL_FILE = "model.safetensors"
RESULT_FILES = (adapter.WEIGHTS_FILE, MODEL_FILE)
_LOCK_FILE = ".lock"
# --overwrite removes them in this order, so that if it is interrupted, the rest can be resumed.
_RUN_FILES = (
    *(SUMMARY_FILE, *RESULT_FILES, adapter.CONFIG_FILE, RECORD_FILE, BEST_FOLDER),
    *(store.FOLDER, METRICS, COMPLETIONS, CONFIG_FILE),
)


@contextlib.contextmanager
def claim(
    settings: RunSettings, command: str, inputs: Mapping[str, Path | str | None]
) -> Iterator[Path]:
    """Locks the run's folder, and removes it again if it is new and the run never begins.

    `inputs` has the files and folders that the run reads, by flag. It may not write over those.
    """
    reuses = settings.resume or settings.overwrite
    named = settings.output or (newest_folder(command) if reuses else None)
    for folder in [named] if named else free_folders(command):
        _check(folder, inputs)
        with contextlib.nullcontext(True) if settings.dry_run else _hold(folder) as is_held:
            found = [] if reuses else _run_files(folder)
            if is_held and not found:
                yield folder
                return
    if not is_held:
        raise InputError(f"Another run is using {folder}. Wait for it, or choose another -o.")
    raise InputError(
        f"{folder} already holds a run ({found[0].name}). Add --resume to go on with it, "
        "--overwrite to replace it, or choose another -o."
    )


class RunFolder:
    """Finds the locked folder of a run in progress, even after the user has moved or renamed it."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, (path / _LOCK_FILE).stat()

    @property
    def path(self) -> Path:
        if not self._has_lock(self._path):
            # The system knows where the lock file, which this process holds open, is now.
            folders = (Path(file.path).parent for file in psutil.Process().open_files())
            if not (moved := next(filter(self._has_lock, folders), None)):
                raise RunError(
                    f"{self._path} was deleted, or moved to another disk, during the run."
                )
            logger.warning("The run's folder has moved to %s. The run goes on there.", moved)
            self._path = moved
        return self._path

    def _has_lock(self, folder: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat((folder / _LOCK_FILE).stat(), self._lock)
        return False


def clear(folder: Path) -> None:
    """Removes what a run wrote, and nothing else that is in the folder."""
    if (folder / CONFIG_FILE).exists():
        for tracker in ("tensorboard", "wandb"):
            shutil.rmtree(folder / tracker, ignore_errors=True)
        if (folder / MODEL_FILE).exists():  # or they would be read as part of the next run's model
            for file in (folder / "config.json", *_copied_from_the_base(folder)):
                file.unlink(missing_ok=True)
    for path in _run_files(folder):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def sweep(folder: Path) -> None:
    """Removes the partly written files that a killed run left, which can take gigabytes."""
    shutil.rmtree(folder / store.FOLDER / ".partial", ignore_errors=True)
    for place in (folder, folder / BEST_FOLDER):
        for name in _RUN_FILES:
            for path in place.glob(f".{name}.*partial"):
                path.unlink()


def _check(folder: Path, inputs: Mapping[str, Path | str | None]) -> None:
    existing = next(path for path in _upwards(folder) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} is not a folder that can be written to. Choose another -o.")
    replaced = [path for path in (folder, *_run_files(folder)) if path.exists()]
    for flag, source in inputs.items():
        # By inode: on a Mac, Run and run are one folder.
        if source and os.path.exists(source) and any(map(Path(source).samefile, replaced)):  # noqa: PTH110
            raise InputError(f"The run would replace its own {flag}, {source}. Choose another -o.")
    if os.path.lexists(folder / "config.json") and not os.path.lexists(folder / CONFIG_FILE):
        raise InputError(f"{folder} has a config.json that no run wrote. Choose another -o.")


@contextlib.contextmanager
def _hold(folder: Path) -> Iterator[bool]:
    """Yields False if another run has the lock. The system releases it when the process ends."""
    made = [path for path in _upwards(folder) if not os.path.lexists(path)]
    lock = filelock.FileLock(folder / _LOCK_FILE)
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            made = []
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot write to {folder}: {reason}. Choose another -o.") from None
        yield lock.is_locked
    finally:
        if lock.is_locked and not _run_files(folder):
            (folder / _LOCK_FILE).unlink(missing_ok=True)
        lock.release()
        for path in made:
            with contextlib.suppress(OSError, ValueError):  # only an empty one goes
                path.rmdir()


def _copied_from_the_base(folder: Path) -> list[Path]:
    """Lists the files that a full run copied. A Python file counts only if a config names it."""
    configs = [file.read_bytes() for file in folder.glob("*config.json")]
    return [
        file
        for file in companion_files(folder, with_code=True)
        if file.suffix != ".py" or any(f'"{file.stem}.'.encode() in config for config in configs)
    ]


def _upwards(folder: Path) -> list[Path]:
    return [folder, *folder.absolute().parents]


def _run_files(folder: Path) -> list[Path]:
    return [folder / name for name in _RUN_FILES if os.path.lexists(folder / name)]
