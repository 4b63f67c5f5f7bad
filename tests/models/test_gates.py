import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import activations, qwen3

from pmetal.models import gates


@pytest.mark.parametrize("up_shape", [(5, 64), (64,)])
def test_value_and_gradients_are_those_of_mlx_lms_swiglu(up_shape):
    keys = mx.random.split(mx.random.key(0), 3)
    gate, cotangent = (4 * mx.random.normal((5, 64), key=key) for key in keys[:2])
    up = mx.random.normal(up_shape, key=keys[2])
    ours, theirs = (mx.vjp(f, [gate, up], [cotangent]) for f in (gates.swiglu, activations.swiglu))
    for got, expected in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_model_has_the_lean_gate_only_for_the_length_of_the_pass():
    with pytest.raises(KeyError), gates.lean_gates(qwen3.MLP(8, 16)):
        assert qwen3.swiglu is gates.swiglu
        raise KeyError
    assert qwen3.swiglu is activations.swiglu
