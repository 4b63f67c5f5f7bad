import mlx.core as mx
import numpy as np
import pytest

from pmetal.ops.expert_lora import add_expert_lora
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


@pytest.mark.parametrize(("x_shape", "shape"), [((3, 1), (3, 2)), ((6,), (6,)), ((1, 2), (1, 2))])
def test_each_row_gets_the_term_of_its_own_expert(either, x_shape, shape):
    random = np.random.default_rng(0)
    shapes = (*x_shape, 1, 270), (*shape, 1, 300), (5, 4, 270), (5, 300, 4)
    x, base, a, b = (random.normal(0, 0.3, size).astype(np.float32) for size in shapes)
    experts = random.integers(0, 5, shape, np.uint32)
    expected = base + 1.5 * x @ a[experts].swapaxes(-1, -2) @ b[experts].swapaxes(-1, -2)
    ours = add_expert_lora(*map(mx.array, (x, base, experts, a, b)), 1.5)
    np.testing.assert_allclose(ours, expected, atol=1e-4)
