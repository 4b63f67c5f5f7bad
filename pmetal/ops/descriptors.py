"""macOS starts a process with a limit of 256 open files, and each connection counts as one."""

import contextlib
import resource

_WANTED = 10240  # OPEN_MAX, which macOS grants whatever its hard limit says


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):  # most runs do with the limit as it is
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
