"""Confines the calling process for good, with nono: Seatbelt on macOS, and Landlock on Linux.

Landlock leaves out file metadata, Unix sockets, UDP and new processes. So on Linux a seccomp filter
also refuses every system call that a program which only computes has no need of.
"""

import errno
import resource
import signal
import site
import socket
import sys
import sysconfig
from pathlib import Path
from typing import Any

import psutil

from pmetal.errors import InputError

MEMORY_BYTES = 2**30
FILE_BYTES = 2**24  # for any one file, which includes what the program prints
_OPEN_FILES = 64

_SYSTEM_PATHS = (
    *("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo"),
    *("/System/Library", "/System/Volumes/Preboot/Cryptexes", "/opt/homebrew/Cellar"),
    *("/opt/homebrew/opt", "/dev/urandom"),
)
_SEATBELT_RULES = (
    "(deny process-fork)",
    "(deny mach-lookup)",  # system services would open files and URLs on the program's behalf
    '(deny sysctl-read (sysctl-name-prefix "kern.proc"))',  # other processes' environments
)
_SYSTEM_CALLS = """
    read readv pread64 write writev pwrite64 lseek open openat close close_range dup dup2 dup3
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 ftruncate fsync
    fdatasync ioctl pipe pipe2 poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait
    epoll_pwait getsockname sendto recvfrom brk mmap munmap mremap mprotect madvise futex
    set_robust_list rseq rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    getrandom getpid gettid getuid geteuid getgid getegid getrlimit uname sysinfo sched_yield
    sched_getaffinity restart_syscall exit exit_group
"""
_CLONE_THREAD = 0x10000
_F_SETLKW, _F_DUPFD_CLOEXEC = 7, 1030  # later commands of fcntl can signal other processes


class Sandbox:
    """Made once, in the process that forks the programs. Raises InputError if there is none."""

    def __init__(self) -> None:
        try:
            import nono_py

            if not nono_py.is_supported():
                raise RuntimeError(nono_py.support_info().details)
            if sys.platform == "linux" and not nono_py.detect_abi().has_truncate:
                raise RuntimeError("this kernel's Landlock cannot stop files being truncated")
            self._filter = _system_call_filter() if sys.platform == "linux" else None
        except (ImportError, RuntimeError, OSError) as error:
            raise InputError(no_sandbox(str(error))) from None
        self._nono = nono_py
        python = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", *site.getsitepackages()]
        self._readable = [path for path in map(Path, (*python, *_SYSTEM_PATHS)) if path.exists()]

    def enter(self, folder: Path, seconds: float) -> None:
        """From here on, the process can write only in `folder`, and read only that and Python."""
        nono, granted = self._nono, self._nono.CapabilitySet()
        for path in self._readable:
            allow = granted.allow_path if path.is_dir() else granted.allow_file
            allow(str(path), nono.AccessMode.READ)
        granted.allow_path(str(folder), nono.AccessMode.READ_WRITE)
        granted.allow_file("/dev/null", nono.AccessMode.READ_WRITE)
        granted.block_network()
        limits = {
            resource.RLIMIT_CPU: int(seconds) + 2,  # in case the process that keeps time is killed
            resource.RLIMIT_FSIZE: FILE_BYTES,
            resource.RLIMIT_NOFILE: _OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        if self._filter:
            limits[resource.RLIMIT_AS] = psutil.Process().memory_info().vms + MEMORY_BYTES
        else:
            for rule in _SEATBELT_RULES:
                granted.platform_rule(rule)
        nono.apply(granted)
        for kind, most in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if self._filter:
            self._filter.load()


def no_sandbox(cause: str) -> str:
    return (
        f"there is no sandbox to run generated code in ({cause:.200}). It needs the nono-py "
        "package, and macOS, or Linux 6.2 with Landlock and libseccomp. It never runs unconfined."
    )


def _system_call_filter() -> Any:
    import pyseccomp
    from pyseccomp import ALLOW, EQ, LE, MASKED_EQ, Arg

    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    for name in _SYSTEM_CALLS.split():
        rules.add_rule(ALLOW, name)
    rules.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))  # only to read its own
    rules.add_rule(ALLOW, "fcntl", Arg(1, LE, _F_SETLKW))
    rules.add_rule(ALLOW, "fcntl", Arg(1, EQ, _F_DUPFD_CLOEXEC))
    # asyncio needs a pair. Unlike a datagram socket, a stream cannot send to another address.
    is_stream = Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)
    rules.add_rule(ALLOW, "socketpair", Arg(0, EQ, socket.AF_UNIX), is_stream)
    return rules
