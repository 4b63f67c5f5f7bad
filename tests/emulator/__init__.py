"""Runs the shipped Metal source where there is no Apple GPU. See docs/kernels.md.

It compiles the source that MLX generates, runs each thread as a fiber, and catches:

- races, missing barriers and wrong barrier flags;
- overruns, reads of unwritten memory, and partly written outputs;
- threads that diverge at a barrier or a SIMD operation;
- over 32 KB of threadgroup memory, or over 31 buffers;
- mixed address spaces and C++17, if `clang++` is installed.

Builds are cached in ~/.cache/pmetal/emulator/.
"""

import collections
import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx

from pmetal.engine import compiled
from pmetal.ops import check, device, dispatch, metal
from tests.emulator.kernel import EmulatedKernel, emulated_compile

REAL_GPU = mx.metal.is_available()
CHIP = {"device_name": "Emulated Apple GPU", "max_recommended_working_set_size": 12 << 30}


class _Overlay(SimpleNamespace):
    """`mlx.core` with a few names replaced. It patches one module, so mlx-lm still sees the CPU."""

    def __getattr__(self, name):
        return getattr(mx, name)


def pretend_mac(**replaced):
    """Makes `pmetal.ops.device` see an Apple GPU, wherever it runs."""
    answers = {
        "metal": SimpleNamespace(is_available=lambda: True),
        "default_device": lambda: SimpleNamespace(type=mx.gpu),
        "device_info": lambda: CHIP,
        "set_wired_limit": lambda limit: 0,
    }
    return mock.patch.object(device, "mx", _Overlay(**answers | replaced))


def forget_choices():
    """Resets the choice of kernels to that of a new process."""
    dispatch._passed.clear()
    dispatch.replaced.clear()
    dispatch.declined.clear()
    metal._build.cache_clear()


@contextlib.contextmanager
def as_gpu(with_checks=False):
    """Makes pmetal run its Metal kernels: on a Mac's GPU, or else in the emulator.

    Yields a Counter of launches by kernel; those of a compiled pass count once for each trace. Each
    kernel is assumed to be right and twice as fast as its fallback; with `with_checks`, its results
    are checked first, as on a user's machine.
    """
    launches = collections.Counter()
    launch = metal.launch

    def counted(variant, inputs, *args, **kwargs):
        launches[variant.kernel] += 1
        return launch(variant, inputs, *args, **kwargs)

    with contextlib.ExitStack() as stack:

        def patch(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        if not REAL_GPU:
            stack.enter_context(pretend_mac())
            patch(metal, "mx", _Overlay(fast=SimpleNamespace(metal_kernel=EmulatedKernel)))
            patch(compiled, "mx", _Overlay(compile=emulated_compile))
        if not with_checks:
            patch(dispatch, "_cached_check", lambda variant: dispatch.KernelCheck(None, 0.0, 2.0))
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch(dispatch, "cache_folder", lambda: cache)
        patch(check, "speedup", lambda kernel, variant: 2.0)
        patch(metal, "launch", counted)
        forget_choices()
        stack.callback(forget_choices)
        yield launches
