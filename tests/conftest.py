import os
import resource
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import mlx.core as mx

from pmetal.files import cache_folder
from pmetal.ops import check, device, dispatch

os.environ["MLX_ENABLE_TF32"] = "0"  # or an M5's float32 products are off by 1e-3
tempfile.tempdir = os.path.realpath(tempfile.gettempdir())  # on a Mac, /var is a link
# The tests send these, which nohup and a shell's background jobs start out ignoring.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("PMETAL_PUBLIC_DATA")):
        pytest.skip("PMETAL_PUBLIC_DATA does not name the folder of public datasets")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def untimed_kernels(tmp_path_factory):
    """On a Mac the tests share the GPU, so a timing must neither fail one nor be kept for runs."""
    with pytest.MonkeyPatch.context() as patch:
        if device.on_gpu():
            models = os.environ.get("HF_HOME") or cache_folder().parent / "huggingface"
            patch.setenv("HF_HOME", str(models))
            patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # subprocesses'
            own = tmp_path_factory.mktemp("trials")
            patch.setattr(dispatch, "cache_folder", lambda: own)
            patch.setattr(check, "speedup", lambda kernel, variant: 2.0)
        yield


@pytest.fixture
def on_cpu():
    """For results that are compared bit for bit: Metal sums a gather's gradient in any order."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def few_open_files():
    """The limit that a Mac's terminal starts with."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def half_precision_experts(monkeypatch):
    """A CPU's `gather_mm` takes only float32. This one has the types of Metal's."""
    gather_mm = mx.gather_mm

    def widened(a, b, **options):
        product = gather_mm(a.astype(mx.float32), b.astype(mx.float32), **options)
        return product.astype(mx.result_type(a, b))

    if not device.on_gpu():
        monkeypatch.setattr(mx, "gather_mm", widened)
