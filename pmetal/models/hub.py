"""Finds a model's files, in a local folder or on the Hub."""

from pathlib import Path

import huggingface_hub as hf
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from pmetal.errors import InputError
from pmetal.models.download import download
from pmetal.models.files import INDEX_FILE, read_config, read_optional, weight_files
from pmetal.models.folder_checks import check_small_files, check_weights, missing_shards

__all__ = ["is_hub_id", "locate", "read_config", "read_optional", "weight_bytes", "weight_files"]


def locate(model: str, *, weights: bool = True, trust_remote_code: bool = False) -> Path:
    """Returns the model's checked folder. Without `weights`, only small files are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise InputError(f"{model} is a file. Give the model's folder, which has its config.json.")
    if folder.is_dir():
        weights = True  # local weights cost nothing to check
    elif not is_hub_id(model):
        raise InputError(f"There is no folder {model}, nor is that a Hub id (owner/name).")
    else:
        folder = download(model, weights, trust_remote_code)
    check_small_files(model, folder, trust_remote_code)
    if weights:
        check_weights(model, folder)
    return folder


def weight_bytes(model: str, folder: Path) -> int | None:
    """The size of the weights as stored, or None if only downloading them would tell."""
    files = weight_files(folder)
    if files and not missing_shards(files):
        return sum(_tensor_bytes(file) for file in files)
    if total := (read_optional(folder, INDEX_FILE).get("metadata") or {}).get("total_size"):
        return int(total)
    try:
        return hf.get_hf_file_metadata(hf.hf_hub_url(model, "model.safetensors")).size
    except Exception:  # the client passes on the errors of whichever HTTP library it uses
        return None


def is_hub_id(model: str) -> bool:
    try:
        validate_repo_id(model)
    except HFValidationError:
        return False
    return True


def _tensor_bytes(file: Path) -> int:
    with file.open("rb") as stream:
        return file.stat().st_size - 8 - int.from_bytes(stream.read(8), "little")
