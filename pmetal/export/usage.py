"""The shell commands that run an export."""

import os
import re
import shlex
import zlib
from pathlib import Path

from pmetal.export.gguf import ADAPTER_FILE, MODEL_FILE, MODELFILE, TEMPLATE_FILE

_LM_STUDIO = "~/.lmstudio/models/pmetal"


def next_commands(format: str, folder: Path, base: str, has_tools: bool = False) -> dict[str, str]:
    """The command for each program that takes an export in `folder`, whose base is `base`."""

    def path(file: str = "") -> str:
        return shlex.quote(str(folder / file))

    # Ollama's names are narrower than a folder's.
    name = re.sub(r"[^a-z0-9_]+", "-", folder.name.lower())[:80].strip("-")
    if not (name and folder.name.isascii()):  # or two names in another script would be the same
        name = f"{name[:70] or 'model'}-{zlib.crc32(os.fsencode(folder.name)):08x}"
    copy = f"{_LM_STUDIO}/{shlex.quote(folder.name)}"  # mkdir fails if another model has the name
    lm_studio = f"mkdir -p {_LM_STUDIO} && mkdir {copy} && cp -R {path()}/. {copy}"
    if format == "gguf":
        return {
            "llama.cpp": f"llama-cli -m {path(MODEL_FILE)}",
            "Ollama": f"ollama create {name} -f {path(MODELFILE)} && ollama run {name}",
            "LM Studio": lm_studio,
        }
    if format == "gguf-lora":
        files = f"--lora {path(ADAPTER_FILE)} --chat-template-file {path(TEMPLATE_FILE)}"
        return {"llama.cpp": f"llama-cli -m BASE.gguf {files}"}
    flags = f" --model {shlex.quote(base)}" * (format == "peft") + " --tools none" * has_tools
    own = {"pmetal": f"pmetal chat {path()}{flags}"}
    return own | {"LM Studio": lm_studio} if format == "mlx" else own
