"""Loads a fast BLAS on Linux, where MLX's wheel bundles the far slower reference BLAS.

The dynamic linker binds MLX to the first `cblas_sgemm` that it finds, so it is enough to load
OpenBLAS globally before MLX. A Mac has Accelerate and needs none of this. This file imports only
the standard library, so that the benchmarks can run it in another trainer's environment.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_name("sgemm.c")
REFERENCE = "reference BLAS"


@functools.cache
def load() -> str:
    """Returns the name of the library that MLX's matrix products will use on the CPU."""
    if sys.platform != "linux":
        return "Accelerate"
    # MLX is bound already, to a fast BLAS only if one was loaded before it.
    if "mlx.core" in sys.modules:
        return "BLAS loaded earlier" if hasattr(ctypes.CDLL(None), "cblas_sgemm") else REFERENCE
    # An idle thread spins for 2 ** this many cycles. At the default, 28, it keeps NumPy off a core.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    try:
        load_wheel(_SOURCE)
        return "OpenBLAS (scipy-openblas32)"
    except (OSError, subprocess.CalledProcessError):
        pass
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
        return "OpenBLAS (system)"
    except OSError:
        return REFERENCE


def load_wheel(source: Path) -> None:
    """Loads scipy-openblas32, and the `cblas_sgemm` that the C file `source` builds on it."""
    ctypes.CDLL(str(_wheel_library()), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(_compiled(source)), ctypes.RTLD_GLOBAL)


def _wheel_library() -> Path:
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec and spec.origin:
        for library in Path(spec.origin).parent.glob("lib/libscipy_openblas*.so"):
            return library
    raise FileNotFoundError("scipy-openblas32")


def _compiled(source: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pmetal"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = cache / f"sgemm-{os.uname().machine}-{digest}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            built = Path(folder) / library.name
            command = ["cc", "-shared", "-fPIC", "-O3", "-pthread", str(source), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True)
            built.replace(library)
    return library
