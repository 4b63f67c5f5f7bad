"""Exports in GGUF, the format of llama.cpp, Ollama and LM Studio."""

import importlib.util

from pmetal.errors import InputError

MODEL_FILE, ADAPTER_FILE = "model.gguf", "adapter.gguf"
MODELFILE, TEMPLATE_FILE = "Modelfile", "chat_template.jinja"


def require_gguf() -> None:
    """Raises InputError if the gguf package is missing. Call it before importing a module here."""
    if importlib.util.find_spec("gguf") is None:
        raise InputError(
            "A GGUF export needs the gguf package. Install pmetal's gguf extra: in its folder, run "
            "`pip install '.[gguf]'`."
        )


def refusal(cause: str) -> InputError:
    return InputError(
        f"Cannot write GGUF: {cause}. Use --format hf, and see whether llama.cpp's "
        "convert_hf_to_gguf.py takes the result; or use --format mlx for LM Studio."
    )
