import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from pmetal.models.head import Head
from pmetal.models.lora import LoRA, LoRAState
from pmetal.ops import cpu


def head_and_hidden(dtype, vocab, rows, size=32):
    random = np.random.default_rng(0)
    layer = nn.Linear(size, vocab, bias=False)
    layer.weight = mx.array(random.normal(0, 1, (vocab, size)), dtype)
    return Head(layer), mx.array(random.normal(0, 1, (rows, size)), dtype).astype(mx.float32)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("logit_rows", [1, 5, 128])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 12.0)])
def test_values_and_gradients_are_those_of_float64(dtype, logit_rows, scale, cap):
    head, hidden = head_and_hidden(dtype, 1000, 9)
    head = Head(head.layer, scale, cap)
    h, w = (np.array(x.astype(mx.float32), np.float64) for x in (hidden, head.layer.weight))
    squashed = np.tanh(h @ w.T / cap) if cap else 0
    logits = scale * (cap * squashed if cap else h @ w.T) / 0.7
    tokens = np.array([0, 63, 64, 999, 500, *logits[5:].argmax(-1)])
    exact = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    cotangent = np.linspace(-1, 2, 9)
    slopes = (np.eye(1000)[tokens] - np.exp(exact)) * cotangent[:, None] / 0.7
    slopes *= scale * (1 - squashed**2)

    def loss(arrays):
        head.layer.weight = arrays["weight"]
        results = head.logprobs(arrays["hidden"], mx.array(tokens, mx.int32), 0.7, True, logit_rows)
        return (results[0] * mx.array(cotangent)).sum(), *results

    arrays = {"hidden": hidden, "weight": head.layer.weight}
    (_, logprobs, entropies), gradients = cpu.value_and_grad(loss, arrays)
    np.testing.assert_allclose(logprobs, exact[np.arange(9), tokens], atol=1e-5, rtol=1e-6)
    np.testing.assert_allclose(entropies, -(np.exp(exact) * exact).sum(-1), atol=1e-5)
    np.testing.assert_allclose(gradients["hidden"], slopes @ w, atol=1e-4)
    of_weight, rounding = gradients["weight"].astype(mx.float32), mx.finfo(dtype).eps
    np.testing.assert_allclose(of_weight, slopes.T @ h, atol=1e-4, rtol=rounding)


@pytest.mark.usefixtures("on_cpu")
def test_a_16_bit_head_is_never_whole_in_float32():
    head, hidden = head_and_hidden(mx.bfloat16, 2**14, 8, size=256)
    head.layer.freeze()
    mx.eval(hidden, head.layer.weight)
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(head.logprobs(hidden, mx.arange(8), 1.0, True, logit_rows=16))
    assert mx.get_peak_memory() - before < head.layer.weight.nbytes / 2


@pytest.mark.parametrize("has_adapter", [False, True], ids=["bias", "adapter"])
def test_a_head_that_is_more_than_a_matrix_gets_its_gradient(has_adapter):
    plain, hidden = head_and_hidden(mx.float32, 50, 7)
    layer, tokens, cotangent = plain.layer, mx.arange(7), mx.linspace(-1, 2, 7)
    layer.weight, layer.bias = layer.weight / 8, mx.linspace(-1, 1, 50)
    if has_adapter:
        layer = LoRA(layer.freeze(), 2, 1.0, LoRAState(), "lm_head")
        layer.lora_a, layer.lora_b = hidden[:2].T / 8, mx.eye(2, 50)
    head, arrays = Head(layer, 0.5, 2.0), {"hidden": hidden, "own": layer.trainable_parameters()}

    def ours(given):
        layer.update(given["own"])
        return head.logprobs(given["hidden"], tokens, 0.7, True, logit_rows=3)[0] @ cotangent

    def naive(given):
        layer.update(given["own"])
        return -nn.losses.cross_entropy(head(given["hidden"]) / 0.7, tokens) @ cotangent

    expected = dict(tree_flatten(mx.grad(naive)(arrays)))
    for name, gradient in tree_flatten(cpu.value_and_grad(ours, arrays)[1]):
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5, err_msg=name)
