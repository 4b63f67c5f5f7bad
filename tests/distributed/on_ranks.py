"""Starts real ranks on loopback with `mlx.launch`, each in a folder of its own.

Each of those ranks takes a list of runs in turn, as starting is slow.
"""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pmetal  # noqa: F401  (loads BLAS, which has to come before MLX)

# isort: split
import mlx.core as mx
import pytest

from pmetal.distributed import heartbeat
from pmetal.errors import PmetalError
from pmetal.rewards import choice
from pmetal.training.optimiser import Optimiser
from tests.engine.eager import draft_every_guess
from tests.training import runs

# As the command does, it joins the others before its slow imports.
_RANK = f"""
from pmetal.distributed.heartbeat import connect; connect()
from {__name__} import be_a_rank; be_a_rank()
"""


@contextlib.contextmanager
def launch(folder, size, command):
    """`command` follows the Python interpreter, and runs in `folder`/rank-N. None outlives this."""
    for rank in range(size):
        (folder / f"rank-{rank}").mkdir(parents=True, exist_ok=True)
    script = 'cd "rank-$MLX_RANK" && echo $$ > pid && exec "$@"'
    program = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring"]
    hosts = ["--hosts", "127.0.0.1", "-n", str(size), "-p", str(_free_ports(size))]
    with subprocess.Popen(
        [*program, *hosts, "--", "/bin/sh", "-c", script, "sh", sys.executable, *command],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(runs.ROOT)},
        text=True,
        process_group=0,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as launcher:
        try:
            # The launcher spins on a core until each rank's input is full, or if its own ends.
            print(" " * 2**17, file=launcher.stdin, flush=True)
            yield launcher
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)


def output(launcher):
    """Its stdout and stderr, once it has ended."""
    with mock.patch.object(launcher, "stdin", None):
        return launcher.communicate(timeout=300)


def finish(launching):
    with launching as launcher:
        return output(launcher)


def take_runs(folder, size, plans, silence_s=heartbeat.SILENCE_S):
    """`plans` has, by name, a run's command and each rank's settings."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    return launch(folder, size, ["-c", _RANK, str(silence_s)])


def finish_runs(folder, size, plans, **options):
    """Takes the runs to their end, and shows the ranks' output if one of them died."""
    _, errors = finish(take_runs(folder, size, plans, **options))
    assert "Traceback" not in errors and "[WARN]" not in errors, errors


def outcome(folder, rank, name):
    return json.loads((folder / f"rank-{rank}/{name}.json").read_text())


@contextlib.contextmanager
def recorded_gradients():
    """Those of every update, unclipped."""
    seen, apply = [], Optimiser.apply

    def record(self, gradients, step):
        seen.append(gradients)
        return apply(self, gradients, step)

    with mock.patch.object(Optimiser, "apply", record):
        yield seen


def _free_ports(count):
    """They lie below those that the system hands out, so nothing takes one before its rank does."""
    while True:
        first = random.SystemRandom().randrange(10_000, 32_000)
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def be_a_rank():
    heartbeat.SILENCE_S = float(sys.argv[1])
    draft_every_guess(pytest.MonkeyPatch())
    rank, in_a_worker = int(os.environ["MLX_RANK"]), choice.UserFunction
    choice.UserFunction = lambda name, *rest: (
        runs.InProcess(getattr(runs, name)) if hasattr(runs, name) else in_a_worker(name, *rest)
    )
    for name, (command, *by_rank) in json.loads(Path("../plans.json").read_text()).items():
        with recorded_gradients() as gradients:
            try:
                ended = runs.run_with(command, by_rank[min(rank, len(by_rank) - 1)])
            except PmetalError as error:
                ended = {"status": error.exit_status, "error": str(error)}
        for number, tensors in enumerate(gradients[:16]):
            mx.save_safetensors(f"{name}-{number}", tensors)
        Path(f"{name}.json").write_text(json.dumps(ended))
