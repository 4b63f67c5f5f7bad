"""Choosing a run's folder and holding it, so that no run harms another."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from pmetal.config.commands import TrainingSettings
from pmetal.config.folders import CONFIG_FILE, newest_folder, next_folder
from pmetal.errors import InputError
from pmetal.models import adapter
from pmetal.training import checkpoint

SUMMARY_FILE = "summary.json"
BEST_FOLDER = "best"
RESULT_FILES = (adapter.WEIGHTS_FILE, "model.safetensors")
_RUN_FILES = (
    *(CONFIG_FILE, SUMMARY_FILE, "metrics.jsonl", "completions.jsonl", adapter.CONFIG_FILE),
    *(*RESULT_FILES, checkpoint.FOLDER, BEST_FOLDER),
)


def choose_folder(settings: TrainingSettings) -> Path:
    """Checks that the run may go there, and writes nothing."""
    reuses = settings.resume or settings.overwrite
    folder = settings.output or (newest_folder if reuses else next_folder)(settings.command)
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} is not a folder that can be written to. Choose another -o.")
    if not reuses:
        _refuse_a_run(folder)
    for flag, start in (("--model", Path(settings.model)), ("--adapter", settings.adapter)):
        if start and start.resolve() in (folder.resolve(), folder.resolve() / BEST_FOLDER):
            raise InputError(f"The run would replace its own {flag}, {start}. Choose another -o.")
    return folder


@contextlib.contextmanager
def hold(folder: Path, settings: TrainingSettings) -> Iterator[None]:
    """The system lets go of the lock however the process ends."""
    is_new = not folder.exists()
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it to end, or choose another -o."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another -o."
        ) from None
    try:
        if not (settings.resume or settings.overwrite):
            _refuse_a_run(folder)  # one may have come and gone since the folder was chosen
        yield
    finally:
        if is_new and not _run_files(folder):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def clear(folder: Path) -> None:
    """Removes what a run wrote, and nothing else that is in the folder."""
    if (folder / CONFIG_FILE).exists():
        for tracker in ("tensorboard", "wandb"):
            shutil.rmtree(folder / tracker, ignore_errors=True)
    for path in _run_files(folder):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _refuse_a_run(folder: Path) -> None:
    if found := _run_files(folder):
        raise InputError(
            f"{folder} already holds a run ({found[0].name}). Add --resume to go on with it, "
            "--overwrite to replace it, or choose another -o."
        )


def _run_files(folder: Path) -> list[Path]:
    return [folder / name for name in _RUN_FILES if os.path.lexists(folder / name)]
