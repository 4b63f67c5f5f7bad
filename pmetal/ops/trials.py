"""Checks a kernel against its twin on made-up inputs, and times the two."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import attention, logprob, sample
from pmetal.ops.attention import KV, SlotTable
from pmetal.ops.dispatch import Trial
from pmetal.ops.metal import Variant

_TYPES = (mx.bfloat16, mx.float16, mx.float32)
# What `pmetal doctor` tries. The first of each kernel is the one that most runs use.
VARIANTS = {
    "logprob": [logprob.variant(dtype, flag) for dtype in _TYPES for flag in (True, False)],
    "sample": [sample.variant(dtype, flag) for dtype in _TYPES for flag in (False, True)],
    "attention": [
        attention.variant(mx.bfloat16, 128, 2),
        attention.variant(mx.bfloat16, 256, 4),
        attention.variant(mx.float16, 80, 1),
        attention.variant(mx.float32, 64, 3),
        attention.variant(mx.bfloat16, 128, 2, (8, 8), (64, 64)),
        attention.variant(mx.bfloat16, 64, 7, (4, 4), (64, 64)),
        attention.variant(mx.float16, 32, 8, (2, 2), (32, 32)),
    ],
}
# By the type of a result: float32 arithmetic, and then one rounding.
TOLERANCES = {mx.int32: 0.0, mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}

_ROUNDS, _CALLS = 5, 4  # several calls an evaluation, or waiting for the GPU is all that is timed


def run(variant: Variant) -> Trial:
    try:
        errors = [
            pair
            for rows in (1, 9)  # an input of under 8 elements is in another address space
            for pair in _errors(variant, _arguments(variant, rows, full_size=False))
        ]
        worst = max(error for error, _ in errors)
        if any(error > tolerance for error, tolerance in errors):
            return Trial(
                f"differs from plain MLX by {worst:.1e}", worst if worst < math.inf else None
            )
        return Trial(None, worst, speedup(variant))
    except (RuntimeError, ValueError, OSError) as error:
        lines = str(error).splitlines() or [type(error).__name__]
        return Trial(f"does not run: {next((x for x in lines if 'error:' in x), lines[0])[:200]}")
    finally:
        mx.clear_cache()


def speedup(variant: Variant) -> float:
    """The twin's best time over the kernel's, for a batch of the usual size."""
    arguments = _arguments(variant, 32, full_size=True)
    best = dict.fromkeys(_functions(variant), math.inf)
    for _ in range(1 + _ROUNDS):  # the first also compiles, and evaluates the arguments
        for function in best:
            start = perf_counter()
            mx.eval([function(*arguments) for _ in range(_CALLS)])
            best[function] = min(best[function], perf_counter() - start)
    fused, twin = best.values()
    return twin / fused


def _functions(variant: Variant) -> tuple[Callable[..., Any], Callable[..., Any]]:
    module = {"logprob": logprob, "sample": sample, "attention": attention}[variant.kernel]
    return module.fused, module.twin


def _errors(variant: Variant, arguments: list[Any]) -> list[tuple[float, float]]:
    """For each result, the largest |kernel - twin| / (1 + |twin|), and what is allowed."""
    fused, twin = _functions(variant)
    results = fused(*arguments)
    # Apple's compiler fails here, if at all. The CPU's stream must not be waiting for the GPU then.
    mx.eval(results)
    with mx.stream(mx.cpu):  # some GPUs multiply float32 matrices at a lower precision
        expected = twin(*map(_widen, arguments))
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
    """The twin is given float32, so that the error is the kernel's alone."""
    if isinstance(x, KV):
        return KV(tuple(map(_widen, x.keys)), tuple(map(_widen, x.values)), x.bits, x.group_size)
    return x.astype(mx.float32) if isinstance(x, mx.array) and x.dtype in _TYPES else x


def _arguments(variant: Variant, rows: int, full_size: bool) -> list[Any]:
    random = np.random.default_rng(0)  # MLX's global generator belongs to the run
    template = dict(variant.template)
    if variant.kernel == "attention":
        return _attention_arguments(template, rows, full_size, random)

    values = 3 * random.standard_normal((rows, 151936 if full_size else 4501), np.float32)
    values[:, 1::4] = -np.inf
    logits = mx.array(values).astype(template["T"])
    if variant.kernel == "logprob":
        tokens = mx.array(4 * random.integers(0, 1000, rows), mx.int32)
        return [logits, tokens, 0.7, template["GRADIENT"]]
    keys = mx.array(random.integers(0, 2**32, (rows, 2), np.uint32))
    temperatures = mx.array(random.uniform(0.5, 2, rows), mx.float32)
    return [logits, keys, temperatures, mx.full(rows, 6.0) if template["CUTOFFS"] else None]


def _attention_arguments(
    template: dict[str, Any], rows: int, full_size: bool, random: np.random.Generator
) -> list[Any]:
    size, kv_heads, capacity = template["SIZE"], *((4, 256) if full_size else (2, 150))

    def normal(*shape: int) -> mx.array:
        return mx.array(random.standard_normal(shape, np.float32)).astype(template["T"])

    def part(name: str, slots: list[int]) -> tuple[KV, SlotTable]:
        bits, group = template[f"{name}_BITS"], template[f"{name}_GROUP"]
        plain = [normal(max(slots) + 1, kv_heads, capacity, size) for _ in range(2)]
        keys, values = (tuple(mx.quantize(x, group, bits)) if bits else (x,) for x in plain)
        lengths = random.integers(capacity // 2 if full_size else 1, capacity + 1, len(slots))
        return KV(keys, values, bits or None, group), SlotTable(slots, lengths.tolist())

    return [
        normal(rows, kv_heads * template["REPEATS"], size),
        *part("PREFIX", [row // 8 for row in range(rows)]),
        *part("SUFFIX", list(range(rows))),
        size**-0.5,
        None if full_size or rows == 1 else 100,
    ]
