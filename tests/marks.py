import pytest


def slow(cases):
    """For `parametrize`: these cases are left out of the quick suite."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]
