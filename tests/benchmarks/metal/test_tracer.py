import importlib
import io
import re
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import activations

from benchmarks.metal.chips import ENCODE_S, LAUNCH_S, M4, M4_MAX, Op, Pipeline, Totals
from benchmarks.metal.graph import VIEWS
from benchmarks.metal.tracer import traced
from pmetal.ops import device


def record(function, *shapes, dtype=mx.bfloat16, training=False):
    def run(tracer):
        arrays = [mx.zeros(shape, dtype) for shape in shapes]
        mx.eval(arrays)
        return tracer.record(lambda: function(*arrays), training)

    return traced(run)


def kinds(ops):
    return [op.kind for op in ops]


def test_a_product_too_large_to_compute_is_counted_exactly():
    m, k, n = 2**14, 2**18, 2**14
    total = Totals.of(record(lambda a, b: a @ b.T, (m, k), (n, k)), M4_MAX)
    assert (total.launches, total.flops) == (1, 2 * m * k * n)
    assert total.bytes == 2 * (m * k + n * k + m * n)
    assert total.seconds == pytest.approx(LAUNCH_S + total.flops / 15e12)


def test_a_view_is_free_until_a_reshape_has_to_copy_it():
    assert record(lambda x: x.T[:4].reshape(2, 2, 8), (8, 16)) == []
    assert record(lambda x: x.T.reshape(-1), (8, 16)) == [Op("copy", 2 * 256, elements=256)]


def test_an_eager_graph_repeats_what_a_compiled_one_shares():
    def twice(x):
        return [mx.exp(x).sum(), mx.exp(x).max()]

    assert kinds(record(twice, (8,))).count("Exp") == 2
    assert kinds(record(lambda x: mx.compile(twice)(x), (8,))).count("Exp") == 1


def long_chain(x, y):
    for _ in range(15):
        x = mx.tanh(x) * y
    return x


def shared_middle(x, y):
    middle = mx.exp(x) + y
    return (middle * 2).sum(), mx.sqrt(middle) - 1


def adam(x, y):
    m, v = 0.9 * x + 0.1 * y, 0.99 * x + 0.01 * mx.square(y)
    return x - m / (mx.sqrt(v) + 1e-8), m, v


@pytest.mark.parametrize(
    "function",
    [
        long_chain,
        shared_middle,
        adam,
        lambda x, y: nn.gelu_approx(x @ y.T) * x[0] + 1,
        lambda x, y: mx.where(x > y.sum(), x, -y).astype(mx.bfloat16),
        mx.grad(lambda x, y: (mx.sigmoid(x @ y) * x).sum()),
    ],
)
def test_compiled_functions_fuse_as_mlx_fuses_them(function):
    x, y, dot = mx.zeros((4, 4)), mx.ones((4, 4)), io.StringIO()
    mx.eval(x, y)
    results = mx.compile(function)(x, y)
    mx.export_to_dot(dot, *(results if isinstance(results, tuple) else [results]))
    real = [name for name in re.findall(r'label ="(\w+)"', dot.getvalue()) if name not in VIEWS]
    ops = record(lambda *xs: mx.compile(function)(*xs), (4, 4), (4, 4), dtype=mx.float32)
    assert len(ops) == len(real)
    assert kinds(ops).count("Compiled") == sum(name.startswith("Compiled") for name in real)


def test_nothing_fuses_under_a_gradient():
    def gradient(x):
        return mx.grad(lambda x: mx.compile(lambda x: mx.exp(mx.sin(x)))(x).sum())(x)

    assert "Compiled" not in kinds(record(gradient, (8,), training=True))


def test_a_custom_gradient_is_charged_in_place_of_the_automatic_one():
    def gradient(x):
        function = mx.custom_function(lambda x: [mx.sin(x), mx.tanh(x)])
        function.vjp(lambda x, cotangents, outputs: cotangents[0] * outputs[1])
        return mx.value_and_grad(lambda x: function(x)[0].sum())(x)

    ops = record(gradient, (8,), dtype=mx.float32, training=True)
    assert sorted(kinds(ops)) == ["Multiply", "Reduce", "Sin", "Tanh"]


def test_the_patches_end_with_the_trace():
    before = mx.eval, mx.compile, mx.array.__float__, device.on_gpu, nn.silu
    with pytest.raises(ZeroDivisionError):
        traced(lambda tracer: 1 / 0)
    assert (mx.eval, mx.compile, mx.array.__float__, device.on_gpu, nn.silu) == before
    kept = traced(lambda tracer: mx.compile(lambda x: x * 3 + 1))
    assert float(kept(mx.array(2.0))) == 7


def test_a_model_first_imported_in_a_trace_keeps_the_shared_swiglu(monkeypatch):
    monkeypatch.delitem(sys.modules, "mlx_lm.models.olmo2", raising=False)
    module = traced(lambda tracer: importlib.import_module("mlx_lm.models.olmo2"))
    assert module.swiglu is activations.swiglu  # by which pmetal finds it, to replace it


def test_a_pass_takes_the_longer_of_the_hosts_time_and_the_gpus():
    pipeline = Pipeline([Op("kernel", 0, kv_bytes=120)] * 100, M4)
    gpu_s, encode_s = 100 * LAUNCH_S, 100 * ENCODE_S
    assert pipeline.seconds(0) == pytest.approx(gpu_s)
    assert pipeline.seconds(0, kv_positions=10**6) == pytest.approx(gpu_s + 0.1)
    assert pipeline.seconds(1e-3) == pytest.approx(1e-3 + encode_s)
    assert pipeline.seconds(1e-3, overlapped=False) > 1e-3 + gpu_s
