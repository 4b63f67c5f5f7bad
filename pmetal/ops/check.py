"""Compares a Metal kernel with its fallback on random inputs, for accuracy and for speed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from pmetal.ops.metal import Variant

FLOAT_TYPES = (mx.bfloat16, mx.float16, mx.float32)
# The tolerance for each output type allows for float32 arithmetic and one final rounding.
TOLERANCES = {mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}

_ROUNDS, _CALLS = 5, 4  # each timing covers several calls, or it would measure only synchronisation


@dataclass(frozen=True)
class Kernel:
    """A Metal kernel and its fallback in plain MLX. Both take the same arguments."""

    fused: Callable[..., Any]
    fallback: Callable[..., Any]
    # Makes arguments from (template, rows, full_size). It uses NumPy, so that a check does not
    # advance MLX's random state.
    random_arguments: Callable[[dict[str, Any], int, bool], list[Any]]
    variants: list[Variant]  # `pmetal doctor` checks all of these; most runs use the first
    vectorised: Callable[..., Any] | None = None  # the same in NumPy, for a CPU


@dataclass(frozen=True)
class KernelCheck:
    """The result of comparing one variant of a kernel with its fallback."""

    fault: str | None  # why it is wrong; None if it is right
    error: float | None = None
    speedup: float | None = None

    @property
    def rejection(self) -> str | None:
        """Why the fallback should be used instead, or None if the kernel is right and faster."""
        if self.speedup is not None and self.speedup < 1:
            return f"runs at {self.speedup:.2f} times the speed of plain MLX"
        return self.fault


def run(kernel: Kernel, variant: Variant) -> KernelCheck:
    try:
        errors = [
            pair
            for rows in (1, 9)  # an input of under 8 elements is in another address space
            for pair in _errors(
                kernel, kernel.random_arguments(dict(variant.template), rows, False)
            )
        ]
        worst = max(error for error, _ in errors)
        if any(error > tolerance for error, tolerance in errors):
            return KernelCheck(
                f"differs from plain MLX by {worst:.1e}", worst if worst < math.inf else None
            )
        return KernelCheck(None, worst, speedup(kernel, variant))
    except (RuntimeError, ValueError, OSError) as error:
        lines = str(error).splitlines() or [type(error).__name__]
        return KernelCheck(
            f"does not run: {next((x for x in lines if 'error:' in x), lines[0])[:200]}"
        )
    finally:
        mx.clear_cache()


def speedup(kernel: Kernel, variant: Variant) -> float:
    """Returns the fallback's best time divided by the kernel's, for a batch of typical size."""
    arguments = kernel.random_arguments(dict(variant.template), 32, True)
    best = dict.fromkeys((kernel.fused, kernel.fallback), math.inf)
    for _ in range(1 + _ROUNDS):  # the first also compiles, and evaluates the arguments
        for function in best:
            start = perf_counter()
            mx.eval([function(*arguments) for _ in range(_CALLS)])
            best[function] = min(best[function], perf_counter() - start)
    fused, fallback = best.values()
    return fallback / fused


def _errors(kernel: Kernel, arguments: list[Any]) -> list[tuple[float, float]]:
    """Returns each output's largest |kernel - fallback| / (1 + |fallback|), and its tolerance."""
    results = kernel.fused(*arguments)
    # A Metal compile error surfaces here, before the CPU's stream can be left waiting for the GPU.
    mx.eval(results)
    with mx.stream(mx.cpu):  # some GPUs multiply float32 matrices at a lower precision
        expected = kernel.fallback(*tree_map(_widen, arguments))
    if isinstance(results, mx.array):
        results, expected = [results], [expected]
    errors = []
    for result, wanted in zip(results, expected, strict=True):
        if result.dtype in FLOAT_TYPES:
            gaps = mx.abs(result.astype(mx.float32) - wanted) / (1 + mx.abs(wanted))
        else:  # tokens and codes must be equal
            gaps = (result != wanted).astype(mx.float32)
        mx.eval(gaps)  # an error during NumPy's conversion would not be a normal exception
        error = np.nan_to_num(np.array(gaps), nan=math.inf, posinf=math.inf).max()
        errors.append((float(error), TOLERANCES.get(result.dtype, 0.0)))
    return errors


def _widen(x: Any) -> Any:
    """Casts a float array to float32, so that the fallback adds no rounding error of its own."""
    return x.astype(mx.float32) if isinstance(x, mx.array) and x.dtype in FLOAT_TYPES else x
