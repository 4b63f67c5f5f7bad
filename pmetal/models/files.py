"""Lists the files of a model's folder, and refuses those that lead out of it."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from pmetal.errors import InputError

INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_PATTERN = "model*.safetensors"  # all that mlx-lm reads
SMALL_FILE_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
STANDARD_FILES = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_COPIED_PATTERNS = ("*.model", "*.tiktoken", "LICENSE*")
_READ_PATTERNS = (*SMALL_FILE_PATTERNS, "*.safetensors", "*.py", "additional_chat_templates/*")
_TOKENIZER_PATH_KEYS = ("vocab_file", "merges_file", "tokenizer_file", "gguf_file")


def companion_files(folder: Path, with_code: bool) -> list[Path]:
    """The files that go with a copy of the weights. The folder may also hold a run's logs."""
    patterns = (*STANDARD_FILES, *_COPIED_PATTERNS, *["*.py"] * with_code)
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def weight_files(folder: Path) -> list[Path]:
    return [inside(folder, file.name) for file in sorted(folder.glob(WEIGHTS_PATTERN))]


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """A JSON file of the folder, exactly as it was written."""
    path, remedy = inside(folder, name), "Fix it, or download it again."
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the folder.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. {remedy}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object. {remedy}")
    return config


def read_optional(folder: Path, name: str) -> dict[str, Any]:
    """As `read_config`, but an absent file gives an empty dict."""
    return read_config(folder, name) if (folder / name).exists() else {}


def inside(folder: Path, name: str) -> Path:
    """Returns `folder / name`, and refuses it if it leads out of the folder and the Hub's cache.

    The folder may be a stranger's, and what pmetal reads from it can end up in an upload.
    """
    root, target = (Path(os.path.realpath(path)) for path in (folder, folder / name))
    if not target.is_relative_to(root) and not _is_hub_blob(target, root):
        raise InputError(
            f"{name} in {folder} leads to {target}, which is outside that folder. If you trust "
            "that file, put a copy of it in the folder, in place of the link or path."
        )
    return folder / name


def check_links(folder: Path) -> None:
    """Applies `inside` to each file that pmetal, transformers or MLX could read for this model."""
    patterns = (*_READ_PATTERNS, *_COPIED_PATTERNS)
    names = [str(file.relative_to(folder)) for p in patterns for file in folder.glob(p)]
    names += [read_optional(folder, "config.json").get("model_file") or "", *indexed_files(folder)]
    tokenizer = read_optional(folder, "tokenizer_config.json")
    named = [*map(tokenizer.get, _TOKENIZER_PATH_KEYS), *tokenizer.get("fast_tokenizer_files", ())]
    # Many tokenizers still name a file on the machine that saved them, which is harmless.
    names += [n for n in named if isinstance(n, str) and os.access(folder / n, os.F_OK)]
    for name in filter(None, names):
        inside(folder, str(name))


def indexed_files(folder: Path) -> set[str]:
    """The weight files that the folder's index names, if it has one."""
    places = read_optional(folder, INDEX_FILE).get("weight_map")
    return set(map(str, places.values())) if isinstance(places, dict) else set()


def _is_hub_blob(target: Path, folder: Path) -> bool:
    """A snapshot in the Hub's cache consists of links to the cache's blobs."""
    caches = [Path(os.path.realpath(constants.HF_HUB_CACHE))]
    caches += [path.parent.parent for path in folder.parents if path.name == "snapshots"]
    places = [target.relative_to(cache) for cache in caches if target.is_relative_to(cache)]
    return any(p.match("models--*/blobs/*") or p.parts[:1] == ("blobs",) for p in places)
