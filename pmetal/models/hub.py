"""Finds a model's files, in a folder or on the Hub, and says what is wrong with them."""

import json
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from pmetal.errors import InputError
from pmetal.models.files import INDEX_FILE, STANDARD_FILES

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_WEIGHTS = "model*.safetensors"  # all that mlx-lm reads
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")
_LISTING_TIMEOUT_S = 10


def locate(model: str, *, weights: bool = True, trust_remote_code: bool = False) -> Path:
    """The model's folder. Without `weights`, only a Hub model's small files are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise InputError(f"{model} is a file. Give the model's folder, which has its config.json.")
    if folder.is_dir():
        weights = True  # they cost nothing to check
    elif not is_hub_id(model):
        raise InputError(f"There is no folder {model}, nor is that a Hub id (owner/name).")
    else:
        folder = _download(model, weights, trust_remote_code)
    _check_small_files(model, folder, trust_remote_code)
    if weights:
        _check_weights(model, folder)
    return folder


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    path = folder / name
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the folder.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Mend it, or fetch it again.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object. Mend it, or fetch it again.")
    return config


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    return read_config(folder, name) if (folder / name).exists() else {}


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(_WEIGHTS))


def weight_bytes(model: str, folder: Path) -> int | None:
    """The size of the weights as stored, or None where it cannot be known without them."""
    files = weight_files(folder)
    if files and not _missing_shards(files):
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
    except errors.HFValidationError:
        return False
    return True


def _tensor_bytes(file: Path) -> int:
    with file.open("rb") as stream:
        return file.stat().st_size - 8 - int.from_bytes(stream.read(8), "little")


def _download(model: str, weights: bool, trust_remote_code: bool) -> Path:
    try:
        return _fetch(model, weights, trust_remote_code)
    except InputError:
        raise
    except Exception as error:  # as above
        cached = hf.try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str) and _is_complete(Path(cached).parent, weights):
            return Path(cached).parent
        raise InputError(_explain(model, error)) from None


def _fetch(model: str, weights: bool, trust_remote_code: bool) -> Path:
    """`snapshot_download` needs a listing, which mirrors may lack, so files come one by one."""
    listed = _listing(model)
    if listed is not None and "config.json" not in listed:
        raise InputError(_not_a_model(model, listed))
    folder = Path(hf.hf_hub_download(model, "config.json")).parent

    def fetch(name: str) -> None:
        if hf.try_to_load_from_cache(model, name, revision=folder.name) is None:
            _if_found(lambda: hf.hf_hub_download(model, name, revision=folder.name))

    def fetch_all(names: Collection[str]) -> None:
        pool = ThreadPoolExecutor(8)
        try:
            list(pool.map(fetch, names))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    fetch_all((*STANDARD_FILES, INDEX_FILE) if listed is None else _matching(listed, *_SMALL_FILES))
    if trust_remote_code:
        fetch_all(_own_code(folder) if listed is None else _matching(listed, "*.py"))
    _check_small_files(model, folder, trust_remote_code)  # before gigabytes are spent on it

    if listed is None:
        listed = set(read_optional(folder, INDEX_FILE).get("weight_map", {}).values())
        if not listed and (weight_files(folder) or _exists(model, "model.safetensors")):
            listed = {"model.safetensors"}
        listed = listed or {name for name in _PICKLES if _exists(model, name)}
    if not (shards := _matching(listed, _WEIGHTS)):
        raise InputError(_no_weights(model, listed))
    for name in shards if weights else ():
        fetch(name)  # in this thread, where Ctrl-C stops it
    return folder


def _listing(model: str) -> set[str] | None:
    try:
        files = hf.HfApi().model_info(model, timeout=_LISTING_TIMEOUT_S).siblings
    except errors.HfHubHTTPError as error:
        if error.response.status_code >= 500:
            raise
        return None  # asking for a file tells a missing model from a missing listing
    return {file.rfilename for file in files} if files else None


def _exists(model: str, name: str) -> bool:
    return _if_found(lambda: hf.get_hf_file_metadata(hf.hf_hub_url(model, name)))


def _if_found(request: Callable[[], object]) -> bool:
    try:
        request()
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if _status(error) != 404:
            raise
        return False
    return True


def _status(error: BaseException | None) -> int | None:
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error.response.status_code if error else None


def _explain(model: str, error: Exception) -> str:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on its Hub page, then run `hf auth login`."
    if status in (401, 404):
        return (
            f"There is no folder {model}, and the Hub has no model of that name. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    if status:
        return f"The Hub refused {model} (HTTP {status}). Try again later, or give a folder."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot store {model}: {error}. Make room, or set HF_HOME to another disk."
    return (
        f"Cannot reach the Hub ({type(error).__name__}), and {model} is not all in the cache. "
        "Connect to the network and unset HF_HUB_OFFLINE, or give a folder."
    )


def _matching(names: Collection[str], *patterns: str) -> list[str]:
    return sorted(n for n in names if "/" not in n and any(fnmatch(n, p) for p in patterns))


def _names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the folder.") from None


def _is_complete(folder: Path, weights: bool) -> bool:
    files = weight_files(folder)
    has_weights = bool(files) and not _missing_shards(files)
    return bool(_matching(_names(folder), *_VOCABULARIES)) and (has_weights or not weights)


def _own_code(folder: Path) -> list[str]:
    """The Python files that loading would run. A config's `auto_map` is for PyTorch alone."""
    files = [read_config(folder).get("model_file")]
    classes = read_optional(folder, "tokenizer_config.json").get("auto_map") or []
    if not (folder / "tokenizer.json").exists():
        classes = classes.get("AutoTokenizer", []) if isinstance(classes, dict) else classes
        files += [name.rpartition(".")[0] + ".py" for name in classes if name]
    return [name for name in files if name]


def _check_small_files(model: str, folder: Path, trust_remote_code: bool) -> None:
    names = _names(folder)
    if "config.json" not in names or "model_type" not in read_config(folder):
        raise InputError(_not_a_model(model, names))
    if (code := _own_code(folder)) and not trust_remote_code:
        raise InputError(
            f"{model} needs its own code to run ({', '.join(code)}). "
            "Read it, then pass --trust-remote-code."
        )
    if not code and not _matching(names, *_VOCABULARIES):
        raise InputError(f"{model} has no tokenizer.json. Copy in its base model's tokenizer.")


def _check_weights(model: str, folder: Path) -> None:
    if not (files := weight_files(folder)):
        raise InputError(_no_weights(model, _names(folder)))
    if missing := _missing_shards(files):
        raise InputError(f"{model} is incomplete: it lacks {missing[0]}. Download it again.")
    for file in files:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{file} is damaged, or a Git LFS pointer ({error}). Delete it and fetch it again."
            ) from None


def _missing_shards(files: list[Path]) -> list[str]:
    """Goes by the names: converted models often carry their source's index, which is stale."""
    names = {file.name for file in files}
    shards = [found for found in map(_SHARD.fullmatch, names) if found]
    if not shards or len(shards) >= int(shards[0][3]):
        return []
    stem, number, count = shards[0].groups()
    every = (f"{stem}-{n + 1:0{len(number)}}-of-{count}.safetensors" for n in range(int(count)))
    return [name for name in every if name not in names]


def _not_a_model(model: str, names: Collection[str]) -> str:
    if "adapter_config.json" in names:
        return f"{model} is an adapter. Give it as --adapter, and its base model as --model."
    if _matching(names, "*.gguf"):
        return f"{model} holds GGUF files, which cannot be trained. Use the model they came from."
    return f"{model} is not a model: it has no config.json with a model_type. Check the name."


def _no_weights(model: str, names: Collection[str]) -> str:
    if _matching(names, *_PICKLES, "pytorch_model*.bin", "*.pt", "*.pth"):
        return (
            f"{model} has only pickled weights, which could run code and are never loaded. "
            "Use a copy in safetensors."
        )
    return f"{model} has no weights: there is no {_WEIGHTS}. Download it again."
