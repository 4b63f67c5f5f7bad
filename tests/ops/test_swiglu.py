import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import activations, qwen3

from pmetal.models.internals import Gates
from pmetal.ops import cpu
from pmetal.ops.swiglu import swiglu


@pytest.mark.parametrize("up_shape", [(5, 67), (67,)])
def test_value_and_gradients_are_those_of_mlx_lms_swiglu(either, up_shape):
    keys = mx.random.split(mx.random.key(0), 3)
    gate, cotangent = (4 * mx.random.normal((5, 67), key=key) for key in keys[:2])
    gate[0, :2] = mx.array([-200, 200])
    inputs = {"gate": gate, "up": mx.random.normal(up_shape, key=keys[2])}

    def results(function):
        def loss(x):
            value = function(x["gate"], x["up"])
            return (value * cotangent).sum(), value

        (_, value), gradients = cpu.value_and_grad(loss, inputs)
        return [value, *gradients.values()]

    for got, expected in zip(results(swiglu), results(activations.swiglu), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def test_a_model_has_our_swiglu_only_for_the_length_of_the_pass():
    with pytest.raises(KeyError), Gates(qwen3.MLP(8, 16)).replaced():
        assert qwen3.swiglu is swiglu
        raise KeyError
    assert qwen3.swiglu is activations.swiglu
