"""Forks confined processes, and kills those that pass a limit. This runs in a worker.

The worker has none of the user's environment variables, and is sent only folders' paths. Each child
reads its own job, so the memory that a reply inherits has never held a test or a secret.

Memory, threads and the folder's size are polled. macOS has no hard limit on memory, so there a
program can exceed it between two polls.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from pmetal.errors import InputError
from pmetal.rewards.tasks.python import programs
from pmetal.rewards.tasks.python.sandbox import FILE_BYTES, MEMORY_BYTES, Sandbox, no_sandbox

_POLL_SECONDS = 0.05
_MOST_THREADS = 64
_MOST_FILES = 256
_FOLDER_BYTES = 4 * FILE_BYTES


@dataclass(frozen=True, slots=True)
class Job:
    """One process's files. It can reach only `work` by name, and has the streams already open."""

    folder: Path

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def write(self, program: str, stdin: str = "", **fields: object) -> None:
        self.work.mkdir(parents=True)
        (self.folder / "job").write_text(json.dumps({"program": program, **fields}))
        (self.folder / "stdin").write_bytes(stdin.encode(errors="replace"))

    def printed(self, stream: str) -> str:
        return (self.folder / stream).read_bytes().decode(errors="replace")


def load(seconds: float) -> Callable[[list[Job]], int | str]:
    """Returns the worker's handler. It runs one job, or two that are joined by pipes.

    It gives the first one's exit status, or else says which limit was passed.
    """
    sandbox = Sandbox()

    def handle(jobs: list[Job]) -> int | str:
        (ask_out, ask_in), (answer_out, answer_in), (ready, not_ready) = (os.pipe() for _ in "123")
        ends = [(answer_out, ask_in), (ask_out, answer_in)]
        children = []
        try:
            try:
                for job, pipes in zip(jobs, ends, strict=False):
                    children.append(os.fork() or _run(job, pipes, not_ready, sandbox, seconds))
            finally:
                for descriptor in (*ends[0], *ends[1], not_ready):
                    os.close(descriptor)
                with os.fdopen(ready, "rb") as report:  # a child closes its end once confined
                    fault = report.read().decode()
            if fault:
                raise InputError(no_sandbox(fault))
            passed_limit = _watch(jobs, children, seconds)
        finally:
            for child in children:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # a zombie, on macOS
                    os.kill(child, signal.SIGKILL)
            statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        return passed_limit or next(filter(None, map(_disk_fault, jobs)), statuses[0])

    return handle


def _run(
    job: Job, pipes: tuple[int, int], not_ready: int, sandbox: Sandbox, seconds: float
) -> NoReturn:
    """The forked child. Whatever happens, it never returns into the worker's loop."""
    status, leave = 1, os._exit
    try:
        try:
            fields = json.loads((job.folder / "job").read_text())
            for number, name in enumerate(("stdin", "stdout", "stderr")):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if number else os.O_RDONLY
                os.dup2(os.open(job.folder / name, flags, 0o600), number)
            for number in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *pipes, not_ready}:  # noqa: PTH208
                with contextlib.suppress(OSError):  # the listing's own is closed already
                    os.close(number)
            os.chdir(job.work)
            tempfile.tempdir = str(job.work)
            sandbox.enter(job.work, seconds)
        except BaseException as error:
            os.write(not_ready, repr(error).encode())
            raise
        os.close(not_ready)
        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        sys.stdout = stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
        status = getattr(programs, fields["program"])(fields, pipes)
        for stream in (sys.stdout, stdout):
            if not stream.closed:
                stream.flush()
    except BaseException as error:
        status = 1
        os.write(2, f"\n{type(error).__name__}: {error!s:.200}\n".encode(errors="replace"))
    finally:
        leave(status)


def _watch(jobs: list[Job], children: list[int], seconds: float) -> str | None:
    """Waits for the first child to end. Time is counted in ticks, so a suspension costs one."""
    processes = [psutil.Process(child) for child in children]
    pause = _POLL_SECONDS / 50
    while seconds > 0:
        began = time.monotonic()
        time.sleep(pause)
        seconds -= min(time.monotonic() - began, 10 * _POLL_SECONDS)
        pause = min(1.3 * pause, _POLL_SECONDS)
        for process, job in zip(processes, jobs, strict=True):
            try:
                if process.status() == psutil.STATUS_ZOMBIE:
                    raise psutil.ZombieProcess(process.pid)
                if process.memory_info().rss > MEMORY_BYTES:
                    return f"it used over {MEMORY_BYTES >> 30} GiB of memory"
                if process.num_threads() > _MOST_THREADS:
                    return f"it started over {_MOST_THREADS} threads"
            except psutil.NoSuchProcess:
                if process is processes[0]:
                    return None
            if fault := _disk_fault(job):
                return fault
    return "it ran past --execution-timeout"


def _disk_fault(job: Job) -> str | None:
    if any((job.folder / name).stat().st_size >= FILE_BYTES for name in ("stdout", "stderr")):
        return f"it printed over {FILE_BYTES >> 20} MiB"
    folders, count, size = [str(job.work)], 0, 0
    try:
        while folders:
            with contextlib.suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    count += 1
                    with contextlib.suppress(FileNotFoundError):
                        size += entry.stat(follow_symlinks=False).st_size
                    folders += [entry.path] * entry.is_dir(follow_symlinks=False)
                    if count > _MOST_FILES or size > _FOLDER_BYTES:
                        return f"it wrote over {_MOST_FILES} files, or {_FOLDER_BYTES >> 20} MiB"
    except OSError:
        return "it made a folder that cannot be measured"
    return None
