"""Raises the limit on open files, which macOS starts at 256 and which counts connections too."""

import contextlib
import resource

_WANTED = 10240  # OPEN_MAX, which macOS grants whatever its hard limit says


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # most runs need no more than the default
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
