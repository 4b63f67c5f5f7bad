import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pmetal.commands.loading import ModelFiles
from pmetal.errors import Interrupted
from pmetal.reporting.reporter import Reporter
from pmetal.training import signals
from pmetal.training.signals import Stopper, StopRequested
from pmetal.training.update import Updater
from tests.training import runs
from tests.training.runs import logged_steps, result, resume, start


@pytest.fixture(autouse=True)
def toy_reward(monkeypatch):
    runs.use_reward(monkeypatch)


def before(monkeypatch, owner, name, action, call=1):
    """Runs `action` once, ahead of a method's nth call."""
    method, calls = getattr(owner, name), iter(range(1, 999))

    def patched(*arguments, **keywords):
        if next(calls) == call:
            action()
        return method(*arguments, **keywords)

    monkeypatch.setattr(owner, name, patched)


@pytest.mark.parametrize(
    ("name", "where", "saved"),
    [
        ("SIGINT", (Updater, "gradients", 11), 2),  # two updates into the third step
        ("SIGTERM", (Updater, "step", 2), 1),
        ("SIGHUP", (Reporter, "step", 3), 3),  # a step that is being written down counts
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_a_signal_saves_the_last_finished_step(tmp_path, monkeypatch, name, where, saved):
    given = {"algorithm": "gspo", "async_rewards": True}
    start(tmp_path / "whole", **given)
    handlers = [signal.getsignal(number) for number in signal.Signals]
    owner, method, call = where
    before(monkeypatch, owner, method, lambda: runs.send(name), call)
    advice = f"{name}. Step {saved} is saved. To go on: pmetal grpo --resume -o {tmp_path}/run$"
    with pytest.raises(Interrupted, match=advice):
        start(tmp_path, **given)

    assert [signal.getsignal(number) for number in signal.Signals] == handlers
    assert runs.checkpoints(tmp_path) == [f"step-{saved:06}"]
    summary = runs.summary(tmp_path)
    assert (summary["ok"], summary["steps"], summary["stopped"]) == (False, saved, name)
    resume(tmp_path)
    assert result(tmp_path) == result(tmp_path / "whole")
    assert logged_steps(tmp_path) == [1, 2, 3, 4]


def test_the_timeout_ends_a_wait_for_a_reward_and_the_run_ends_well(tmp_path, monkeypatch, caplog):
    late = []

    async def hanging(group, step):
        if step == 2:
            late.append(1000)
            await asyncio.sleep(600)
        return await runs.low_ids(group, step)

    runs.use_reward(monkeypatch, hanging)
    monkeypatch.setattr(Stopper, "elapsed", property(lambda self: sum(late)))
    caplog.set_level("INFO", "pmetal")
    summary = start(tmp_path, timeout=500)
    assert (summary["ok"], summary["steps"], summary["stopped"]) == (True, 1, "--timeout")
    assert "The time is up. Step 1 is saved. To go on: pmetal grpo --resume" in caplog.text


def test_a_stop_during_loading_is_prompt_and_touches_nothing(tmp_path, monkeypatch):
    start(tmp_path / "old", max_steps=1)
    kept = runs.contents(tmp_path)
    monkeypatch.setattr(ModelFiles, "load", lambda *a, **k: time.sleep(600))
    summary = resume(tmp_path / "old", max_steps=2, timeout=0.3)
    assert (summary["ok"], summary["steps"], summary["stopped"]) == (True, 1, "--timeout")

    before(monkeypatch, ModelFiles, "load", lambda: runs.send("SIGTERM"))
    with pytest.raises(Interrupted, match=r"SIGTERM.*still loading"):
        start(tmp_path / "old", overwrite=True)
    assert start(tmp_path / "old", output=tmp_path / "new/run", timeout=1e-9)["steps"] == 0
    assert runs.contents(tmp_path) == kept
    assert not (tmp_path / "new").exists()


def test_a_timeout_during_loading_gives_every_key_of_the_summary(tmp_path):
    early, whole = start(tmp_path / "early", timeout=1e-9), start(tmp_path / "whole", max_steps=1)
    assert early["steps"] == 0 and early.keys() == whole.keys() | {"stopped"}


def test_a_stop_is_not_mistaken_for_the_error_that_a_library_makes_of_it():
    with Stopper() as stopper, pytest.raises(StopRequested), stopper.interruptible():
        try:
            runs.send("SIGTERM")
        except BaseException:
            raise ImportError from None


def test_under_nohup_a_hangup_is_ignored():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Stopper(timeout=1e300) as stopper, stopper.interruptible():
            runs.send("SIGHUP")
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert stopper.reason is None


def test_a_mac_is_kept_awake_for_just_the_length_of_the_run(tmp_path, monkeypatch):
    fake, note = tmp_path / "caffeinate", tmp_path / "note"
    fake.write_text(f'#!/bin/sh\necho "$$ $@" > {note}.new; mv {note}.new {note}; exec sleep 600\n')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(signals, "sys", type("sys", (), {"platform": "darwin"}))

    def check():
        runs.wait_until(note.exists)
        assert psutil.pid_exists(int(note.read_text().split()[0]))

    before(monkeypatch, Updater, "step", check)
    start(tmp_path, max_steps=1)
    pid, *arguments = note.read_text().split()
    assert arguments == ["-i", "-w", str(os.getpid())]
    assert not psutil.pid_exists(int(pid))


@contextlib.contextmanager
def running(folder, **options):
    """A real process, some way into an endless run, and its workers."""
    given = {"reward": runs.TOY + "paced", "async_rewards": True, "max_steps": 10**6}
    with runs.spawn([*runs.flags(folder, **given), "--json"], cwd=folder, **options) as process:
        try:
            runs.wait_until(lambda: process.poll() or logged_steps(folder))
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


@pytest.mark.slow
def test_ctrl_c_exits_130_with_no_traceback_and_no_worker_left(tmp_path):
    with running(tmp_path, process_group=0) as (process, workers):
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, "")
    assert "Stopped: SIGINT. Step" in err and "Traceback" not in err
    assert workers and not any(map(runs.is_running, workers))


@pytest.mark.slow
def test_a_closed_terminal_saves_and_exits_130(tmp_path):
    ours, theirs = pty.openpty()
    with running(tmp_path, stdout=theirs, stderr=theirs) as (process, _):
        os.close(ours)
        os.close(theirs)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 130
    assert runs.checkpoints(tmp_path)[-1] == f"step-{logged_steps(tmp_path)[-1]:06}"


@pytest.mark.slow
def test_a_second_ctrl_c_quits_while_the_first_waits_for_scores(tmp_path):
    start(tmp_path, max_steps=1, async_rewards=True)
    (tmp_path / "pace").write_text("50")
    flags = runs.flags(tmp_path, resume=True, async_rewards=True, reward=runs.TOY + "paced")
    with runs.spawn(flags, cwd=tmp_path) as process:
        runs.wait_until(lambda: logged_steps(tmp_path) == [1, 2])
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130
    runs.wait_until(lambda: not any(map(runs.is_running, workers)), 10)
    assert resume(tmp_path)["steps"] == 4
    assert logged_steps(tmp_path) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_signal_while_the_libraries_load_exits_130(tmp_path):
    script = f"""
import os, signal, sys
from pmetal.cli.main import main
sys.addaudithook(lambda event, given: event == "import" and given[0] == "mlx_lm"
                 and os.kill(os.getpid(), signal.SIGTERM))
main({json.dumps(runs.flags(tmp_path))})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1][:16]) == (130, "Stopped: SIGTERM")
    assert not (tmp_path / "run").exists()
