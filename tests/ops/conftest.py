import mlx.core as mx
import pytest

from pmetal.ops import cpu, metal
from tests.emulator import as_gpu


@pytest.fixture(params=["fallback", "vectorised", "kernel"])
def either(request, monkeypatch):
    """Runs a test in plain MLX, in NumPy and with the kernel, and checks that the kernel ran."""
    if request.param == "fallback":
        monkeypatch.setattr(cpu, "in_use", lambda: False)
    if request.param != "kernel":
        with mx.stream(mx.cpu):
            yield request.param
    else:
        with as_gpu() as launches:
            yield request.param
        assert launches


@pytest.fixture
def mutate(monkeypatch):
    """mutate(kernel, old, new) edits the first `old` in the source that a kernel is built from."""
    shipped = metal.source

    def edit(kernel, old, new):
        assert old in shipped(kernel)
        mutant = shipped(kernel).replace(old, new, 1)
        monkeypatch.setattr(metal, "source", lambda k: mutant if k == kernel else shipped(k))
        metal._build.cache_clear()

    return edit
