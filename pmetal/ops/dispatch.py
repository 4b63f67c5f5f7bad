"""Chooses among a Metal kernel, its NumPy version for a CPU, and its fallback in plain MLX."""

import contextlib
import hashlib
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from pydantic import TypeAdapter

from pmetal import __version__
from pmetal.files import cache_folder, write_atomically
from pmetal.ops import check, cpu, device, metal
from pmetal.ops.check import Kernel, KernelCheck
from pmetal.ops.metal import Variant

log = logging.getLogger(__name__)

_CHECK_JSON = TypeAdapter(KernelCheck)
_passed: set[Variant] = set()
replaced: dict[str, str] = {}  # the kernels that failed their check, each with the reason
declined: set[str] = set()  # kernels that met an input which they do not support


def choose(kernel: Kernel, variant: Variant) -> Callable[..., Any]:
    """Returns the function to call. On a GPU, a variant is checked when it is first used.

    If one variant fails, all variants of that kernel fall back. A check evaluates only its own
    arrays, so it can run inside `mx.grad` or `mx.compile`.
    """
    if cpu.in_use() and (vectorised := kernel.vectorised):
        return lambda *given: (vectorised if cpu.takes(*given) else kernel.fallback)(*given)
    if not device.on_gpu() or variant.kernel in replaced:
        return kernel.fallback
    if variant not in _passed:
        if rejection := (_cached_check(variant) or run_check(kernel, variant)).rejection:
            reason = f"the {variant.kernel} kernel ({variant}) {rejection}"
            replaced[variant.kernel] = reason
            log.warning("Using plain MLX, since %s. `pmetal doctor` tries it again.", reason)
            return kernel.fallback
        _passed.add(variant)
    return kernel.fused


def decline(kernel: str, what: str) -> None:
    """Records that a call uses the fallback, because the kernel does not support `what`."""
    if device.on_gpu() and kernel not in declined:
        declined.add(kernel)
        log.info("Using plain MLX, since the %s kernel does not take %s.", kernel, what)


def run_check(kernel: Kernel, variant: Variant) -> KernelCheck:
    """Checks the variant, and caches the result on disk for later runs."""
    result = check.run(kernel, variant)
    with contextlib.suppress(OSError):  # with no cache, the next run only repeats the check
        path = _cache_path(variant)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _CHECK_JSON.dump_json(result))
    return result


def _cached_check(variant: Variant) -> KernelCheck | None:
    try:
        return _CHECK_JSON.validate_json(_cache_path(variant).read_bytes())
    except (OSError, ValueError):
        return None


def _cache_path(variant: Variant) -> Path:
    system = (device.name(), platform.release(), mx.__version__, __version__)  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr((system, str(variant), metal.source(variant.kernel))).encode())
    return cache_folder() / "kernels" / f"{variant.kernel}-{digest.hexdigest()[:24]}.json"
