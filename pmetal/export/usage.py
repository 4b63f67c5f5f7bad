"""The shell commands that run an export."""

import re
import shlex
from pathlib import Path

from pmetal.export.gguf import ADAPTER_FILE, MODEL_FILE, MODELFILE, TEMPLATE_FILE

_LM_STUDIO = "~/.lmstudio/models/pmetal"


def next_commands(format: str, folder: Path, base: str) -> dict[str, str]:
    """The command for each program that takes an export in `folder`, whose base is `base`."""

    def path(file: str = "") -> str:
        return shlex.quote(str(folder / file))

    # Ollama's names are narrower than a folder's.
    name = re.sub(r"[^a-z0-9_]+", "-", folder.name.lower())[:80].strip("-") or "my-model"
    lm_studio = f"mkdir -p {_LM_STUDIO} && cp -R {path()}/. {_LM_STUDIO}/{name}"
    if format == "gguf":
        return {
            "llama.cpp": f"llama-cli -m {path(MODEL_FILE)}",
            "Ollama": f"ollama create {name} -f {path(MODELFILE)} && ollama run {name}",
            "LM Studio": lm_studio,
        }
    if format == "gguf-lora":
        files = f"--lora {path(ADAPTER_FILE)} --chat-template-file {path(TEMPLATE_FILE)}"
        return {"llama.cpp": f"llama-cli -m BASE.gguf {files}"}
    own = {"pmetal": f"pmetal chat {path()}" + f" --model {shlex.quote(base)}" * (format == "peft")}
    return own | {"LM Studio": lm_studio} if format == "mlx" else own
