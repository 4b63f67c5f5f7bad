"""The files of a model's folder, besides its config.json and its weights."""

from pathlib import Path

INDEX_FILE = "model.safetensors.index.json"
STANDARD_FILES = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_PATTERNS = ("*.model", "*.tiktoken", "LICENSE*")


def companion_files(folder: Path, with_code: bool) -> list[Path]:
    """The files that go with a copy of the weights. The folder may also hold a run's logs."""
    patterns = (*STANDARD_FILES, *_PATTERNS, *["*.py"] * with_code)
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
