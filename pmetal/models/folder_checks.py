"""Checks that a model's folder is complete and safe to load, and says what is wrong with it."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pmetal.errors import InputError
from pmetal.models.config import mlx_config
from pmetal.models.files import (
    WEIGHTS_PATTERN,
    check_links,
    read_config,
    read_optional,
    weight_files,
)

PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
HOLDS_GGUF = (
    "holds GGUF files, which pmetal cannot load. Run them in llama.cpp, or name the run or the "
    "model from which they were made."
)
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def own_code(folder: Path) -> list[str]:
    """The Python files that loading would run. Only PyTorch reads config.json's `auto_map`."""
    files = [read_config(folder).get("model_file")]
    classes = read_optional(folder, "tokenizer_config.json").get("auto_map") or []
    if not (folder / "tokenizer.json").exists():
        classes = classes.get("AutoTokenizer", []) if isinstance(classes, dict) else classes
        files += [name.rpartition(".")[0] + ".py" for name in classes if name]
    return [name for name in files if name]


def check_small_files(model: str, folder: Path, trust_remote_code: bool) -> None:
    """Makes every check that needs no weights."""
    names = _names(folder)
    if "config.json" not in names or not isinstance(read_config(folder).get("model_type"), str):
        raise InputError(not_a_model(model, names))
    check_links(folder)
    if (code := own_code(folder)) and not trust_remote_code:
        raise InputError(
            f"{model} needs its own code to run ({', '.join(code)}). "
            "Read it, then pass --trust-remote-code."
        )
    if not code and not has_vocabulary(folder):
        raise InputError(f"{model} has no tokenizer.json. Copy in its base model's tokenizer.")
    mlx_config(read_config(folder), model)


def check_weights(model: str, folder: Path) -> None:
    if not (files := weight_files(folder)):
        raise InputError(no_weights(model, _names(folder)))
    if missing := missing_shards(files):
        raise InputError(f"{model} is incomplete: it lacks {missing[0]}. Download it again.")
    for file in files:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{file} is damaged, or a Git LFS pointer ({error}). Delete it and fetch it again."
            ) from None


def missing_shards(files: list[Path]) -> list[str]:
    """Finds absent shards by the files' names, since a converted model's index is often stale."""
    names = {file.name for file in files}
    shards = [found for found in map(_SHARD.fullmatch, names) if found]
    if not shards or len(shards) >= int(shards[0][3]):
        return []
    stem, number, count = shards[0].groups()
    every = (f"{stem}-{n + 1:0{len(number)}}-of-{count}.safetensors" for n in range(int(count)))
    return [name for name in every if name not in names]


def not_a_model(model: str, names: Collection[str]) -> str:
    if "adapter_config.json" in names:
        return f"{model} is an adapter. Give it as --adapter, and its base model as --model."
    if matching(names, "*.gguf"):
        return f"{model} {HOLDS_GGUF}"
    return f"{model} is not a model: it has no config.json with a model_type. Check the name."


def no_weights(model: str, names: Collection[str]) -> str:
    if matching(names, *PICKLES, "pytorch_model*.bin", "*.pt", "*.pth"):
        return (
            f"{model} has only pickled weights, which could run code and are never loaded. "
            "Use a copy in safetensors."
        )
    return f"{model} has no weights: there is no {WEIGHTS_PATTERN}. Download it again."


def matching(names: Collection[str], *patterns: str) -> list[str]:
    return sorted(n for n in names if "/" not in n and any(fnmatch(n, p) for p in patterns))


def _names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the folder.") from None


def has_vocabulary(folder: Path) -> bool:
    return bool(matching(_names(folder), *_VOCABULARIES))
