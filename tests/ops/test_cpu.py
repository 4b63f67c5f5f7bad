import mlx.core as mx
import numpy as np
import pytest

from pmetal.models.fallback import FallbackModel
from pmetal.models.pack import Pack
from pmetal.ops import cpu, logprob, row_blocks, sample, softmax
from pmetal.ops.swiglu import swiglu
from tests.naive import group_of, random_ids, relative_error, tiny_policy

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def calls(monkeypatch):
    """The modules whose NumPy functions have been called."""
    modules, call = set(), cpu.call

    def recorded(function, *others):
        modules.add(function.__module__.rpartition(".")[2])
        return call(function, *others)

    monkeypatch.setattr(cpu, "call", recorded)
    return modules


@pytest.mark.parametrize("kernel", [logprob.KERNEL, sample.KERNEL], ids=["logprob", "sample"])
def test_numpy_agrees_with_the_fallback_over_several_blocks(kernel):
    for variant in kernel.variants:
        arguments = kernel.random_arguments(dict(variant.template), 33, False)
        pairs = zip(kernel.vectorised(*arguments), kernel.fallback(*arguments), strict=True)
        for got, expected in pairs:
            rounding = mx.finfo(got.dtype).eps if got.dtype.size == 2 else 1e-5
            assert got.dtype == expected.dtype
            assert mx.allclose(got, expected, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize("masked", [None, (3, 1, 1, 9), (5, 4)])
def test_softmax_of_strided_scores_agrees_with_the_fallback(masked, monkeypatch):
    monkeypatch.setattr(row_blocks, "_BLOCK", 40)
    monkeypatch.setattr(row_blocks, "_THREADS", 3)
    random = np.random.default_rng(0)
    scores = mx.array(random.normal(0, 30, (3, 2, 9, 5)), mx.float32).swapaxes(2, 3)
    visible = masked and mx.array(random.random(masked) < 0.7)
    expected = softmax.fallback(scores, visible)
    np.testing.assert_allclose(softmax.vectorised(scores, visible), expected, atol=1e-6)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_training_pass_in_numpy_has_the_gradient_of_plain_mlx(recompute, calls):
    policy = tiny_policy()
    group = group_of(random_ids(9, 0), random_ids(7, 1), random_ids(5, 2))
    pack, weights = Pack([(group, [c.turns[0] for c in group.completions])]), policy.weights

    def loss(weights):
        policy.set_weights(weights)
        return policy.logprobs(pack, 0.8, differentiable=True, recompute=recompute)[0].sum()

    calls.clear()  # of loading
    expected = mx.grad(loss)(weights)
    assert not calls
    assert relative_error(cpu.value_and_grad(loss, weights)[1], expected) < 1e-5
    assert calls == {"logprob", "softmax", "swiglu"}


def test_a_compiled_or_exported_function_takes_the_fallback(calls):
    def function(x):
        return logprob.token_logprobs(softmax.softmax(swiglu(x, x)), mx.array([1]), 1.0)[0]

    x = mx.array([[1.0, 2.0, 3.0]])
    compiled = mx.compile(function)(x)
    mx.export_function(lambda record: None, softmax.softmax, x)
    assert not calls
    np.testing.assert_allclose(compiled, function(x), atol=1e-6)
    assert len(calls) == 3


def test_a_model_that_we_do_not_know_may_evaluate_as_it_runs(monkeypatch):
    policy = tiny_policy()
    policy.network = FallbackModel(policy.model, policy.network.lora_state, False)
    block = type(policy.model.layers[0])
    call = block.__call__
    monkeypatch.setattr(block, "__call__", lambda b, x, *rest: mx.eval(x) or call(b, x, *rest))
    group = group_of(random_ids(9, 0), random_ids(7, 1))
    pack = Pack([(group, group.completions[0].turns)])

    def loss(weights):
        policy.set_weights(weights)
        return policy.logprobs(pack, 1.0, differentiable=True)[0].sum()

    assert mx.isfinite(cpu.value_and_grad(loss, policy.weights)[0])
