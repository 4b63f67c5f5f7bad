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
# By the type of a result: float32 arithmetic, and then one rounding.
TOLERANCES = {mx.int32: 0.0, mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}

_ROUNDS, _CALLS = 5, 4  # several calls an evaluation, or waiting for the GPU is all that is timed


@dataclass(frozen=True)
class Kernel:
    """A Metal kernel and its fallback in plain MLX, which take the same arguments."""

    fused: Callable[..., Any]
    fallback: Callable[..., Any]
    # (template, rows, full_size) -> arguments. Drawn by NumPy: MLX's generator belongs to the run.
    random_arguments: Callable[[dict[str, Any], int, bool], list[Any]]
    variants: list[Variant]  # that `pmetal doctor` checks; most runs use the first


@dataclass(frozen=True)
class KernelCheck:
    """How one variant of a kernel did against its fallback."""

    fault: str | None  # why it is wrong; None if it is right
    error: float | None = None
    speedup: float | None = None

    @property
    def objection(self) -> str | None:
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
    """The fallback's best time over the kernel's, for a batch of the usual size."""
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
    """For each result, the largest |kernel - fallback| / (1 + |fallback|), and what is allowed."""
    results = kernel.fused(*arguments)
    # Apple's compiler fails here, if at all. The CPU's stream must not be waiting for the GPU then.
    mx.eval(results)
    with mx.stream(mx.cpu):  # some GPUs multiply float32 matrices at a lower precision
        expected = kernel.fallback(*tree_map(_widen, arguments))
    if isinstance(results, mx.array):
        results, expected = [results], [expected]
    errors = []
    for result, wanted in zip(results, expected, strict=True):
        got = result.astype(mx.float32)
        gaps = mx.abs(got - wanted) / (1 + mx.abs(wanted))
        mx.eval(gaps)  # or NumPy would, and there an error is no ordinary exception
        error = np.nan_to_num(np.array(gaps), nan=math.inf, posinf=math.inf).max()
        errors.append((float(error), TOLERANCES[result.dtype]))
    return errors


def _widen(x: Any) -> Any:
    """The fallback is given float32, so that the error is the kernel's alone."""
    return x.astype(mx.float32) if isinstance(x, mx.array) and x.dtype in FLOAT_TYPES else x
