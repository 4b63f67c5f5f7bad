"""Tells glibc's allocator, which holds MLX's arrays on Linux, what to do with freed memory."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_NEVER, _DEFAULT, _LARGEST = -1, 2**17, 2**25  # its values, in bytes


def keep_freed_memory(keep: bool) -> None:
    """Keeps it for reuse, which saves page faults, or gives each large array back at once."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST if keep else _DEFAULT)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER if keep else _DEFAULT)
        libc.malloc_trim(0)
