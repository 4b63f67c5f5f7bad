"""Describes the device that MLX computes on, and sets it up for a run."""

import contextlib
import functools
import logging
import timeit
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import psutil

from pmetal import blas
from pmetal.ops import descriptors, malloc

log = logging.getLogger(__name__)

# MLX's cache of freed buffers is capped at the planned peak divided by this. Uncapped, it grows
# until the machine stalls.
CACHE_SHARE = 16
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For each cgroup controller (version 2 has no name): the limit's file, the usage's file, and the
# key in memory.stat for file pages, which the system can reclaim.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def on_gpu() -> bool:
    """Says whether MLX computes on an Apple GPU."""
    return mx.metal.is_available() and mx.default_device().type == mx.gpu


def name() -> str:
    kind = "Metal" if on_gpu() else "CPU"
    return f"{mx.device_info().get('device_name', 'unknown')} ({kind})"


def working_set_bytes() -> int:
    """Returns the most memory that MLX's arrays should take, including what they hold already."""
    if on_gpu():
        return int(mx.device_info()["max_recommended_working_set_size"])
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()])
    return free + mx.get_active_memory() + mx.get_cache_memory()


def peak_bytes() -> int:
    return mx.get_peak_memory()


def blas_gflops() -> float:
    """Measures the speed of a float32 matrix product on the CPU."""
    side = 768
    x = mx.ones((side, side))
    times = timeit.repeat(lambda: mx.eval(mx.matmul(x, x, stream=mx.cpu)), repeat=4, number=1)
    return 2 * side**3 / min(times) / 1e9


def prepare(planned_bytes: int, wire: bool = True, is_tight: bool = False) -> None:
    """Sets MLX's cache limit, the limit on open files and, on a Mac, the wired limit.

    If the budget `is_tight`, a CPU gives up some speed to hold as little freed memory as it can.
    """
    mx.set_cache_limit(planned_bytes // CACHE_SHARE)
    descriptors.raise_limit()  # an episode of a task app takes two connections
    if on_gpu():
        # Wiring stops macOS from paging the weights out between passes. MLX's default is 0.
        mx.set_wired_limit(working_set_bytes() if wire else 0)
        return
    if is_tight:
        mx.set_cache_limit(planned_bytes // CACHE_SHARE // 8)
    malloc.keep_freed_memory(not is_tight)
    if blas.load() == blas.REFERENCE:
        _warn_of_slow_blas()


@functools.cache
def _warn_of_slow_blas() -> None:
    log.warning(
        "MLX is using the reference BLAS, which is some 50 times slower than OpenBLAS. In Python, "
        "import pmetal before mlx or mlx_lm. Otherwise install a C compiler (`cc`) so that "
        "scipy-openblas32 can be loaded, or the system's libopenblas."
    )


def _room_in_cgroups() -> Iterator[int]:
    """Yields the bytes left under the memory limit of this process's cgroup and its ancestors."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, reclaimable = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUP_ROOT / controller / group
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, room + int(counts.get(reclaimable, 0)))
