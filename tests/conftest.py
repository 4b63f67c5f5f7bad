import os
from pathlib import Path

import pytest
from hypothesis import settings

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("PMETAL_PUBLIC_DATA")):
        pytest.skip("PMETAL_PUBLIC_DATA does not name the folder of public datasets")
    return Path(folder)
