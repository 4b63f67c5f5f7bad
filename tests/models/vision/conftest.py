import mlx.core as mx
import pytest


@pytest.fixture(autouse=True)
def uncompiled():
    """On a CPU, each of mlx-vlm's compiled functions would cost seconds in a C++ compiler."""
    mx.disable_compile()
    yield
    mx.enable_compile()
