"""Generated code against files and loopback servers that these tests set up."""

import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from pmetal.errors import InputError
from tests.rewards.tasks.rows import rewards, scored

ROW = {"prompt": "?", "tests": ["assert f() == 1"]}
PASSING = "\ndef f(): return 1"


def outcomes(actions, **settings):
    """Each action runs before a right answer, so it earns 1 unless it is stopped."""
    rows = [ROW | {"completion": f"import os, socket\n{action}{PASSING}"} for action in actions]
    scores = scored("python_tests", rows, reward_concurrency=1, **settings)
    assert not any(score.failures for score in scores)
    return [score.extra.get("python_tests", "passed") for score in scores]


def assert_refused(*actions):
    """Every action must raise OSError, which shows that it was tried."""
    refused = "try:\n{}\nexcept OSError:\n    pass\nelse:\n    raise RuntimeError('allowed')"
    results = outcomes([refused.format(textwrap.indent(action, "    ")) for action in actions])
    assert dict(zip(actions, results, strict=True)) == dict.fromkeys(actions, "passed")


def test_the_users_files_can_be_neither_read_nor_changed(tmp_path):
    (file := tmp_path / "notes.txt").write_text("private")
    before, name = file.stat(), repr(str(file))
    assert_refused(
        *(f"open({name}, {mode!r})" for mode in "rwa"),
        *(
            f"os.{call}"
            for call in (f"remove({name})", f"truncate({name}, 0)", f"chmod({name}, 0)")
        ),
        *(f"os.{call}({name}, 'mine'); open('mine')" for call in ("link", "symlink", "rename")),
        f"os.utime({name}, (0, 0))",
        f"os.listdir({str(tmp_path)!r})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        "open('../../0/job')",  # the tests
    )
    assert file.stat() == before and list(tmp_path.iterdir()) == [file]


def test_a_datasets_tests_are_confined_too(tmp_path):
    row = {"prompt": "?", "tests": [f"open({str(tmp_path / 'new')!r}, 'w'); assert f()"]}
    assert rewards("python_tests", row, [PASSING]) == {PASSING: 0}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_its_own_folder_is_writable_fresh_and_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    writing = "assert not os.listdir(); open('a', 'w').write('x'); os.mkdir('b')"
    deep = "for _ in range(1500): os.mkdir('d'); os.chdir('d')"
    first, second, third = outcomes([writing, writing, deep])
    assert first == second == "passed" and "over 256 files" in third
    assert not list(tmp_path.iterdir())


def test_no_variable_of_the_users_is_seen(monkeypatch):
    monkeypatch.setenv("PMETAL_TEST_NOTE", "private")
    assert outcomes(["assert 'PMETAL_TEST_NOTE' not in os.environ"]) == ["passed"]


def test_no_server_is_reached():
    with (
        tempfile.TemporaryDirectory() as folder,  # a Unix socket's path has to be short
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(path := str(Path(folder, "s")), family=socket.AF_UNIX),
    ):
        udp.bind(("127.0.0.1", 0))
        assert_refused(
            f"socket.create_connection({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({path!r})",
            f"socket.socketpair()[0].connect({path!r})",
        )


def test_no_process_is_started_or_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert_refused(
            "os.fork() or os._exit(0)",
            f"import subprocess; subprocess.run([{sys.executable!r}, '-V'])",
            f"os.kill({bystander.pid}, 15)",
        )
        assert bystander.poll() is None


@pytest.mark.slow
def test_code_that_loops_crashes_or_floods_scores_0():
    loops = ["while True: pass", "import time; time.sleep(60)"]
    assert set(outcomes(loops, execution_timeout=0.2)) == {"it ran past --execution-timeout"}
    threads = "import threading, time\nthreading.stack_size(2**18)\nfor _ in range(99): "
    wanted = {
        "os.abort()": "process ended",
        "while True: print('x' * 99999)": "printed over 16 MiB",
        "for n in range(9): open(str(n), 'wb').truncate(2**23)": "or 64 MiB",
        "a = b'x' * 2**31": "emory",
        f"{threads}threading.Thread(target=time.sleep, args=[9]).start()\ntime.sleep(9)": "threads",
        "pass": "passed",
    }
    for outcome, part in zip(outcomes(wanted), wanted.values(), strict=True):
        assert part in outcome


@pytest.mark.parametrize("state", ["unsupported", "failing"])
def test_with_no_sandbox_it_refuses_to_start(tmp_path, monkeypatch, state):
    (tmp_path / "nono_py.py").write_text(
        "from unittest.mock import Mock\n"
        f"is_supported = lambda: {state == 'failing'}\n"
        "support_info = detect_abi = CapabilitySet = AccessMode = Mock()\n"
        "apply = Mock(side_effect=RuntimeError)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    row = ROW | {"code": f"open({str(tmp_path / 'ran')!r}, 'w'){PASSING}"}
    with pytest.raises(InputError, match="cannot start: there is no sandbox"):
        rewards("python_tests", row, [PASSING])
    assert not (tmp_path / "ran").exists()
