import mlx.core as mx
import pytest

from pmetal.ops import metal
from tests.emulator import as_gpu


@pytest.fixture(params=["fallback", "kernel"])
def either(request):
    """Runs a test with the fallback and then with the kernel, and checks that the kernel ran."""
    if request.param == "fallback":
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
