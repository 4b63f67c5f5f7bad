"""Applies a NumPy function to arrays a few rows at a time, on several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BLOCK = 2**16  # elements of each array that a chain of NumPy calls can keep in the L2 cache
_BLOCKS_A_THREAD = 2  # fewer would not repay waking it
_LIMIT = os.environ.get("OPENBLAS_NUM_THREADS", "")  # the user's limit for matrix products
_THREADS = min(4, int(_LIMIT) if _LIMIT.isdecimal() and int(_LIMIT) else os.cpu_count() or 1)
_pool = ThreadPoolExecutor(thread_name_prefix="numpy")  # which starts a thread only when asked


def by_row_blocks(function: Callable[..., None], arrays: Sequence[np.ndarray]) -> None:
    """Calls `function` with the same rows of each array, as matrices.

    All axes but the last count as rows, and are broadcast to the last array's. An array that is
    written must be contiguous.
    """
    rows = arrays[-1].shape[:-1]
    if not arrays[-1].size:
        return
    whole = [x if x.shape[:-1] == rows else np.broadcast_to(x, rows + x.shape[-1:]) for x in arrays]
    matrices = [x.reshape(-1, x.shape[-1]) for x in whole]
    step = max(1, _BLOCK // max(x.shape[1] for x in matrices))
    starts = range(0, len(matrices[0]), step)
    untaken = iter(starts)

    def work() -> None:
        with np.errstate(all="ignore"):  # infinities and NaNs pass silently, as they do in MLX
            for start in untaken:
                function(*(x[start : start + step] for x in matrices))

    helpers = [_pool.submit(work) for _ in range(1, min(_THREADS, len(starts) // _BLOCKS_A_THREAD))]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
