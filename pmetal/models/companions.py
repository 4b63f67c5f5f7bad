"""Writes the files that go with trained weights: the config, tokenizer, template and processor.

They are the base model's, changed so that other programs prompt the model as it was trained.
"""

import json
from pathlib import Path
from typing import Any

from pmetal.files import write_atomically
from pmetal.models import template
from pmetal.models.config import Config, mlx_config
from pmetal.models.families import family_of
from pmetal.models.files import companion_files, inside, read_config
from pmetal.models.record import TrainingRecord
from pmetal.models.vocabulary import load_tokenizer

_JINJA, _LEGACY_TEMPLATE = "chat_template.jinja", "chat_template.json"
_TOKENIZER, _PROCESSOR = "tokenizer_config.json", "processor_config.json"
_PREPROCESSOR = "preprocessor_config.json"


def write_config(folder: Path, config: Config, dtype: str) -> None:
    """Writes config.json for weights of type `dtype`, for MLX and both versions of transformers."""
    config = _without_paths(mlx_config(config))
    for part in (config, config.get("text_config"), config.get("vision_config")):
        if isinstance(part, dict):
            part |= {"dtype": dtype, "torch_dtype": dtype}
    _write_json(folder / "config.json", config)


def write_companions(
    folder: Path, source: Path, record: TrainingRecord | None, trust_remote_code: bool
) -> None:
    """Copies the companion files of the model in `source`. Its code is copied only if trusted."""
    names = [file.name for file in companion_files(source, with_code=trust_remote_code)]
    editable = [n for n in names if n.endswith("_config.json") or n == _LEGACY_TEMPLATE]
    written = {name: read_config(source, name) for name in editable}
    files: dict[str, Any] = {name: _without_paths(config) for name, config in written.items()}
    if _JINJA in names:
        files[_JINJA] = inside(source, _JINJA).read_text(encoding="utf-8", errors="replace")
        written[_JINJA] = files[_JINJA]
    if record and (trained := _trained_template(record, source, trust_remote_code)):
        _set_template(files, trained)
    if record and record.vlm:
        kind = family_of(read_config(source)).image_processor
        for options in (files.get(_PREPROCESSOR), files.get(_PROCESSOR, {}).get("image_processor")):
            if options:
                (_bound_qwen if kind == "qwen" else _bound_idefics)(options, record.max_image_size)

    for name in sorted({*names, *files}):
        content = files.get(name)
        if content == written.get(name):
            write_atomically(folder / name, inside(source, name).read_bytes())
        elif isinstance(content, str):
            write_atomically(folder / name, content)
        elif content is not None:
            _write_json(folder / name, content)


def write_licences(folder: Path, source: Path) -> None:
    """Copies only the licence files, for an export that holds its tokenizer itself."""
    for name in (file.name for file in companion_files(source, with_code=False)):
        if name.startswith("LICENSE"):
            write_atomically(folder / name, inside(source, name).read_bytes())


def _trained_template(
    record: TrainingRecord, source: Path, trust_remote_code: bool
) -> str | dict[str, str] | None:
    """A raw run gets a template that passes the messages' text through, with no roles."""
    text = template.RAW if record.is_raw else record.template
    if text not in (template.RAW, template.TRANSCRIPT):
        return text
    # pmetal adds the tokenizer's BOS to every prompt. Other programs leave that to the template.
    tokenizer = load_tokenizer(source, trust_remote_code)
    return "{{ bos_token }}" * (tokenizer.encode("a")[0] == tokenizer.bos_token_id) + str(text)


def _set_template(files: dict[str, Any], trained: str | dict[str, str]) -> None:
    """Replaces each copy of the chat template, since programs differ in which one they read."""
    stored = [files.get(name, {}).get("chat_template") for name in (_TOKENIZER, _LEGACY_TEMPLATE)]
    if trained == next(filter(None, [files.get(_JINJA), *stored]), None):
        return
    tokenizer = files.setdefault(_TOKENIZER, {})
    if isinstance(trained, dict):  # chat_template.jinja would take the place of all of these
        tokenizer["chat_template"] = [{"name": n, "template": t} for n, t in trained.items()]
        files.pop(_JINJA, None)
        trained = trained.get("default", "")
    else:
        tokenizer["chat_template"] = files[_JINJA] = trained
    for name in (_LEGACY_TEMPLATE, _PROCESSOR):
        if "chat_template" in files.get(name, {}):
            files[name]["chat_template"] = trained


def _bound_qwen(options: Config, max_size: int) -> None:
    """Qwen's processor limits an image's area, so it gets that of the largest trained image."""
    cell, size = options["patch_size"] * options["merge_size"], options.get("size") or {}
    most = (max(1, max_size // cell) * cell) ** 2
    most = min(most, options.get("max_pixels") or size.get("longest_edge") or most)
    least = min(most, options.get("min_pixels") or size.get("shortest_edge") or 56 * 56)
    options["size"] = {"shortest_edge": least, "longest_edge": most}
    options |= {"min_pixels": least, "max_pixels": most}


def _bound_idefics(options: Config, max_size: int) -> None:
    """Limits the processor's image size to `max_size`, but to no less than one tile.

    Idefics' processor scales every image to `size`, and then cuts it into tiles.
    """
    tile = options["max_image_size"]["longest_edge"]
    if options.get("do_image_splitting", True):
        longest = max(tile, min(max_size, options["size"]["longest_edge"]))
        options |= {"size": {"longest_edge": longest}, "do_image_splitting": longest > tile}


def _without_paths(config: Config) -> Config:
    """Drops the keys in which transformers notes where the files were when it saved them."""

    def is_path(key: str, value: Any) -> bool:
        is_absolute = isinstance(value, str) and value.startswith(("/", "~"))
        return key == "_name_or_path" or (is_absolute and key.endswith(("_path", "_file", "_dir")))

    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not is_path(key, value)
    }


def _write_json(path: Path, content: Config) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")
