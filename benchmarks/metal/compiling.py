"""Stands in for `mx.compile` under a tracer, because an export refuses a compiled primitive."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from benchmarks.metal.graph import arrays_in, placeholders, with_arrays

if TYPE_CHECKING:
    from benchmarks.metal.tracer import Tracer

_compile = mx.compile
_COMPILED = type(_compile(abs))
_PACKAGES = ("pmetal.", "mlx_lm.models.", "mlx.nn")  # whose compiled functions are looked for


class Compiler:
    """Makes each call of a compiled function one node, which costs its fused graph."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._is_inlining = tracer, False

    def patches(self) -> Iterator[tuple[Any, str, Any]]:
        yield mx, "compile", self._compile
        wrap = functools.cache(_wrap)  # a function that modules share stays one object
        for module, name, value in _module_attributes():
            if isinstance(value, _COMPILED):
                yield module, name, wrap(value)

    def call(self, compiled: Callable[..., Any], state: Any, args: Any, kwargs: Any) -> Any:
        if self._is_inlining:
            return compiled(*args, **kwargs)
        inputs = arrays_in((args, kwargs))
        # MLX fuses nothing under a gradient that is not compiled too.
        if not self._tracer.is_recording or _are_differentiated(inputs):
            with self._inlining():
                return compiled(*args, **kwargs)

        args, kwargs = with_arrays((args, kwargs), placeholders(inputs))
        with self._inlining():
            (results, _), cost = self._tracer.fused_cost(lambda: (compiled(*args, **kwargs), state))
        outputs, kept = arrays_in(results), arrays_in(state)
        fresh = self._tracer.node(cost, inputs or [mx.array(0)], outputs + kept)
        for array, value in zip(kept, fresh[len(outputs) :], strict=True):
            array[...] = value
        return with_arrays(results, fresh)

    def _compile(self, fun: Any, inputs: Any = None, outputs: Any = None, **options: Any) -> Any:
        return _wrap(_compile(fun, inputs, outputs, **options), outputs)

    @contextlib.contextmanager
    def _inlining(self) -> Iterator[None]:
        self._is_inlining = True
        mx.disable_compile()
        try:
            yield
        finally:
            mx.enable_compile()
            self._is_inlining = False


def unwrap_imports() -> None:
    """Restores the compiled functions of modules that were first imported during a trace."""
    for module, name, value in _module_attributes():
        if inspect.isfunction(value) and hasattr(value, "stands_in_for"):
            setattr(module, name, value.stands_in_for)


def _wrap(compiled: Callable[..., Any], state: Any = None) -> Callable[..., Any]:
    """A cache may keep the result beyond its trace, so each call looks for the current one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(compiler := getattr(mx.compile, "__self__", None), Compiler):
            return compiler.call(compiled, state, args, kwargs)
        return compiled(*args, **kwargs)

    call.stands_in_for = compiled
    return call


def _module_attributes() -> list[tuple[Any, str, Any]]:
    modules = [module for name, module in sys.modules.items() if name.startswith(_PACKAGES)]
    return [(module, *item) for module in modules for item in vars(module).items()]


def _are_differentiated(arrays: list[mx.array]) -> bool:
    """On such arrays MLX runs a compiled function's Python at every call, instead of once."""
    calls = []
    probe = _compile(lambda *xs: calls.append(None) or mx.array(0))
    probe(*arrays)
    probe(*arrays)
    return len(calls) == 2
