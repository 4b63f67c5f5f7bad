import shutil
from pathlib import Path

UV = shutil.which("uv") or Path(__file__).parents[1] / ".tools" / "bin" / "uv"  # as `make` finds it


def from_conda(program):
    """The program from `make llama.cpp ollama`, or else from the PATH. None if there is none."""
    own = Path(__file__).parents[1].glob(f".tools/*/bin/{program}")
    return next(own, None) or shutil.which(program)
