"""Runs MLX code as it would run on Metal, but records each evaluation instead of computing it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map

from benchmarks.metal import kernels
from benchmarks.metal.chips import Op
from benchmarks.metal.compiling import Compiler, unwrap_imports
from benchmarks.metal.fusion import fuse
from benchmarks.metal.graph import (
    Known,
    Primitive,
    Value,
    arrays_in,
    graph_of,
    placeholders,
    while_exporting,
    with_arrays,
)
from benchmarks.metal.rules import LINK, Opaque, ops_of
from pmetal.ops import causal, device, dispatch, gated_delta, metal

T = TypeVar("T")


def traced(function: Callable[["Tracer"], T], for_timing: bool = False) -> T:
    """Calls `function` with MLX and pmetal's dispatch patched. Build the model and engine in it.

    With `for_timing` nothing is recorded, and the host does the work that it would do on a Mac.
    """
    tracer = Tracer()
    with contextlib.ExitStack() as stack:
        stack.callback(unwrap_imports)
        for patch in (*tracer.evaluation(), *(_cheap_ops() if for_timing else tracer.stand_ins())):
            stack.enter_context(mock.patch.object(*patch))
        return while_exporting(lambda: function(tracer))


class Tracer:
    """Replaces what is evaluated with placeholders, and costs the graphs that it is asked to."""

    def __init__(self) -> None:
        self.own_s = 0.0  # the CPU time spent in place of evaluating
        self._ops: list[Op] | None = None
        self._only_if: Callable[[], bool] = lambda: True
        self._stated: list[Opaque] = []
        self._backward: list[mx.array] | None = None  # of custom gradients, until it is evaluated

    def record(
        self,
        function: Callable[[], Any],
        training: bool = False,
        only_if: Callable[[], bool] = lambda: True,
    ) -> list[Op]:
        """Returns the GPU's work for all that `function` evaluates or returns.

        With `training`, each fused operation and custom function is charged its gradient too.
        `only_if` is asked at each evaluation.
        """
        mx.random.seed(0)  # or the splits of the key so far would be part of the graph
        ops = self._ops = []
        self._only_if = only_if
        self._backward = [] if training else None
        try:
            self.evaluate(function())
        finally:
            self._ops = self._backward = None
        return ops

    def evaluate(self, *trees: Any) -> None:
        began = time.thread_time()
        arrays = [x for x in arrays_in(trees) if not isinstance(x, Known)]
        if arrays and self.is_recording:
            primitives = graph_of([*arrays, *self._take_backward()]).primitives
            self._ops += ops_of(primitives, self._stated_cost)
        for array, placeholder in zip(arrays, placeholders(arrays), strict=True):
            array[...] = placeholder
        self.own_s += time.thread_time() - began

    def evaluation(self) -> Iterator[tuple[Any, str, Any]]:
        """Yields the patches that choose the Metal path, and that keep MLX from computing it."""
        yield device, "on_gpu", lambda: True
        yield dispatch, "choose", lambda kernel, *_: kernel.fused
        yield causal, "has_fused_backward", lambda queries, keys, size, width: size <= 128
        yield gated_delta, "has_kernel", lambda *_: True
        yield mx, "eval", self.evaluate
        yield mx, "async_eval", self.evaluate
        for name in ("__float__", "__int__", "__bool__", "item", "tolist"):
            yield mx.array, name, self._evaluating(getattr(mx.array, name))

    def stand_ins(self) -> Iterator[tuple[Any, str, Any]]:
        """Yields the patches for what cannot be exported, or is several primitives on a CPU."""
        yield metal, "launch", self._launch
        yield mx.fast, "rms_norm", self._rms_norm
        yield mx.fast, "rope", self._rope
        yield mx.fast, "scaled_dot_product_attention", self._attention
        yield mx.fast, "gated_delta_update", self._gated_delta
        yield mx, "custom_function", functools.partial(_CustomFunction, self)
        yield from Compiler(self).patches()

    def with_gradient(self, results: T, inputs: Any, gradient: Callable[[], Any]) -> T:
        """Gives `results` a gradient that costs what `gradient` returns.

        An export refuses `mx.custom_function`. So the gradient flows to `inputs` through sums of
        the type `LINK`, which are not counted, and the real work is recorded beside them.
        """
        if self._backward is None:
            return results
        backward, self._backward = self._backward, None
        backward += arrays_in(gradient())
        self._backward = backward
        floats = [x for x in arrays_in(inputs) if mx.issubdtype(x.dtype, mx.floating)]
        # Two links from one input would be merged by the export, and put back as real casts.
        floats = mx.depends(floats, list(map(mx.stop_gradient, arrays_in(results))))
        link = sum(x.astype(LINK).sum() for x in floats)
        return tree_map(
            lambda y: (mx.stop_gradient(y).astype(LINK) + link).astype(y.dtype), results
        )

    @contextlib.contextmanager
    def without_gradients(self) -> Iterator[None]:
        backward, self._backward = self._backward, None
        try:
            yield
        finally:
            self._backward = backward

    @property
    def is_recording(self) -> bool:
        return self._ops is not None and self._only_if()

    def fused_cost(self, function: Callable[[], T]) -> tuple[T, Opaque]:
        """Returns what `function` does, and the cost of computing that under `mx.compile`."""
        outer = self._take_backward()
        results = function()
        graph = graph_of([*arrays_in(results), *self._take_backward()], compiled=True)
        self._backward = outer or self._backward
        return results, Opaque(tuple(ops_of(fuse(graph), self._stated_cost)))

    def _take_backward(self) -> list[mx.array]:
        taken = list(self._backward or ())
        if taken:
            self._backward = []
        return taken

    def _evaluating(self, convert: Callable[[mx.array], Any]) -> Callable[[mx.array], Any]:
        return lambda x: self.evaluate(x) or convert(x)

    def node(self, cost: Opaque, inputs: Sequence[mx.array], likes: Sequence[Any]) -> list[Any]:
        """Adds one node to the graph, which carries its cost's index as its grid size."""
        self._stated.append(cost)
        return _empty_kernel(len(inputs), len(likes))(
            inputs=list(inputs),
            output_shapes=[x.shape for x in likes],
            output_dtypes=[x.dtype for x in likes],
            grid=(len(self._stated), 1, 1),
            threadgroup=(1, 1, 1),
        )

    def _stated_cost(self, node: Primitive) -> Opaque:
        return self._stated[node.arguments[3] - 1]

    def _launch(
        self, variant: metal.Variant, inputs: dict[str, mx.array], outputs: dict[str, Any], *_, **__
    ) -> list[mx.array]:
        read = {name: Value(str(id(x)), x.shape, x.dtype) for name, x in inputs.items()}
        written = {name: Value(name, *output) for name, output in outputs.items()}
        cost = Opaque((kernels.custom_kernel(variant.kernel, read, written),), "rows")
        return self.node(cost, list(inputs.values()), list(written.values()))

    def _fused(self, forward: Opaque, backward: Op, inputs: list[mx.array]) -> mx.array:
        def gradient() -> list[mx.array]:
            return self.node(Opaque((backward,)), [mx.array(0)], inputs[:1])

        stopped = inputs if self._backward is None else list(map(mx.stop_gradient, inputs))
        return self.with_gradient(self.node(forward, stopped, inputs[:1])[0], inputs, gradient)

    def _rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        forward = Opaque((kernels.streamed("norm", [x, x]),), "no gaps")
        return self._fused(forward, kernels.streamed("norm", [x, x, x]), [x])

    def _rope(self, x: mx.array, *_: Any, offset: int | mx.array, **__: Any) -> mx.array:
        op = kernels.streamed("rope", [x, x])
        return self._fused(Opaque((op,)), op, [x, *arrays_in(offset)])

    def _attention(self, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
        forward = Opaque((kernels.fused_attention(q, k, v),))
        inputs = [q, k, v, *arrays_in(options.get("mask"))]
        return self._fused(forward, kernels.fused_attention(q, k, v, backward=True), inputs)

    def _gated_delta(self, *inputs: mx.array) -> list[mx.array]:
        """Returns the outputs and the last state."""
        likes = [inputs[2], inputs[-1]]

        def gradient() -> list[mx.array]:
            return self.node(Opaque((kernels.gated_delta(inputs, True),)), [mx.array(0)], inputs)

        stopped = inputs if self._backward is None else list(map(mx.stop_gradient, inputs))
        results = self.node(Opaque((kernels.gated_delta(inputs),), "rows"), stopped, likes)
        return self.with_gradient(results, inputs, gradient)


class _CustomFunction:
    """Stands in for `mx.custom_function`."""

    def __init__(self, tracer: Tracer, function: Callable[..., Any]) -> None:
        self._tracer, self._function = tracer, function

    def vjp(self, gradient: Callable[..., Any]) -> Callable[..., Any]:
        self._gradient = gradient
        return gradient

    def __call__(self, *args: Any) -> Any:
        with self._tracer.without_gradients():
            results = self._function(*args)

        def gradient() -> Any:
            primals = args[0] if len(args) == 1 else args
            trees = primals, results, results  # the second is for the cotangents
            return results, self._gradient(*with_arrays(trees, placeholders(arrays_in(trees))))

        return self._tracer.with_gradient(results, args, gradient)


def _cheap_ops() -> Iterator[tuple[Any, str, Any]]:
    """Yields patches that make each fused operation one primitive, as it is on a Mac."""
    if not mx.metal.is_available():
        yield mx.fast, "rms_norm", lambda x, weight, eps: mx.depends(x, arrays_in([x, weight])[-1])
        yield mx.fast, "rope", lambda x, *_, offset, **__: mx.depends(x, arrays_in([x, offset])[-1])
        yield mx.fast, "scaled_dot_product_attention", lambda q, k, v, **_: mx.depends(q, [k, v])


@functools.cache
def _empty_kernel(inputs: int, outputs: int) -> Any:
    names = [f"i{n}" for n in range(inputs)], [f"o{n}" for n in range(outputs)]
    return mx.fast.metal_kernel("stand_in", *names, "")
