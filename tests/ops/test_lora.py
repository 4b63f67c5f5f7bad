import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops.lora import LoRATerm, add_lora
from tests.emulator import as_gpu


def arguments(rows, columns, rank=4):
    random = np.random.default_rng(0)

    def normal(*shape):
        return mx.array(random.normal(0, 0.3, shape), mx.float32)

    terms = [LoRATerm(start, normal(270, rank), normal(rank, size)) for start, size in columns]
    return normal(rows, 270), normal(rows, 1100), terms, 1.5


def assert_right(outputs, x, base, terms, scale):
    x, base = np.array(x, np.float64), np.array(base)
    for output, (start, a, b) in zip(outputs, terms, strict=True):
        expected = base[:, start : start + b.shape[1]] + scale * x @ np.array(a) @ np.array(b)
        np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.parametrize(
    "columns", [[(0, 1100)], [(0, 8), (1060, 40)], [(0, 1032), (1032, 4), (1036, 64)]]
)
def test_each_term_is_added_to_its_own_columns(either, columns):
    case = arguments(3, columns)
    assert_right(add_lora(*case), *case)


@pytest.mark.parametrize(("rows", "size", "rank"), [(65, 8, 4), (2, 6, 4), (2, 8, 65)])
def test_sizes_that_do_not_suit_the_kernel_take_matrix_products(rows, size, rank):
    case = arguments(rows, [(0, size)], rank)
    with as_gpu() as launches:
        assert_right(add_lora(*case), *case)
    assert not launches
