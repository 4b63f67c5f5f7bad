import shutil
from pathlib import Path

UV = shutil.which("uv") or Path(__file__).parents[1] / ".tools" / "bin" / "uv"  # as `make` finds it
