import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pmetal.config.sections import WatchSettings
from pmetal.errors import InputError, RunError
from pmetal.records import Score
from pmetal.reporting import pace
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.logs import check_metrics_path
from pmetal.reporting.reporter import Reporter
from tests.reporting.synthetic import scored_group


def train(folder, last, resumed=0, **settings):
    with Reporter(folder, WatchSettings(**settings), RunFacts("grpo", 9, resumed)) as reporter:
        reporter.start({"model": "tiny"})
        for step in range(resumed + 1, last + 1):
            reporter.step({"step": step, "reward": 0.5}, [scored_group("ab", [1, 0])], [[1, -1]])
            reporter.eval(step, {"eval/accuracy": 0.25})
        reporter.sync()
        reporter.end({"ok": True})


def read(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def outline(path):
    return " ".join(f"{line.get('event', '')}{line.get('step', '')}" for line in read(path))


def test_lines_are_strict_json_and_in_the_file_at_once(tmp_path):
    text = "×\u2028\x85\ud800\n"
    odd = Score(None, {"f": float("nan")}, {"f": "timed out"}, "7", {"n": np.arange(2), "s": {1}})
    group = replace(scored_group([text], [0], number=5), scores=(odd,))
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 1)) as reporter:
        metrics = {"step": 1, "loss": float("inf"), "kl": None, "reward": np.float32(0.5)}
        reporter.step(metrics, [group], [[None]])
        [line], [completion] = (
            read(tmp_path / "metrics.jsonl"),
            read(tmp_path / "completions.jsonl"),
        )
    assert line.pop("timestamp")
    assert line == {"event": "step", "step": 1, "loss": None, "kl": None, "reward": 0.5}
    assert completion == {
        "step": 1,
        "group": 5,
        "sample": 0,
        "prompt": "What is 2 + 2?",
        "completion": text,
        "gold": "4",
        "extracted": "7",
        "reward": None,
        "rewards": {"f": None},
        "advantage": None,
        "truncated": False,
        "length": 2,
        "failures": {"f": "timed out"},
        "extra": {"n": [0, 1], "s": "{1}"},
    }


@pytest.mark.parametrize("torn", [b"", b'{"step": 2, "rew', b'{"step": 1}', b"\0\0\xff\n"])
@pytest.mark.parametrize("reached", [2, 4])
def test_a_resume_logs_each_step_once(tmp_path, torn, reached):
    train(tmp_path, reached)
    for name in ("metrics.jsonl", "completions.jsonl"):
        with (tmp_path / name).open("ab") as file:
            file.write(torn)
    train(tmp_path, 2, resumed=2)
    train(tmp_path, 3, resumed=2)
    assert (
        outline(tmp_path / "metrics.jsonl") == "start step1 eval1 step2 eval2 start step3 eval3 end"
    )
    assert outline(tmp_path / "completions.jsonl") == "1 1 2 2 3 3"


def test_starting_from_step_zero_empties_the_logs(tmp_path):
    train(tmp_path, 3)
    train(tmp_path, 1)
    assert outline(tmp_path / "metrics.jsonl") == "start step1 eval1 end"
    assert outline(tmp_path / "completions.jsonl") == "1 1"


def test_log_metrics_path_follows_a_resume(tmp_path):
    run, path = tmp_path / "run", tmp_path / "new" / "m.jsonl"
    train(run, 3, log_metrics=path)
    train(run, 2, resumed=1, log_metrics=path)
    assert outline(path) == "start step1 eval1 start step2 eval2 end"
    assert path.read_bytes() == (run / "metrics.jsonl").read_bytes()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("resumed", [0, 1])
def test_another_runs_metrics_are_set_aside(tmp_path, resumed):
    path = tmp_path / "m.jsonl"
    train(tmp_path / "run", 1)
    path.write_text(theirs := '{"event": "step", "step": 7}\n')
    (tmp_path / "m.1.jsonl").write_text("older")
    train(tmp_path / "run", 2, resumed, log_metrics=path)
    assert (tmp_path / "m.2.jsonl").read_text() == theirs
    assert (tmp_path / "m.1.jsonl").read_text() == "older"
    assert path.read_bytes() == (tmp_path / "run" / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["rows.jsonl", ".", "rows.jsonl/m.jsonl"])
def test_log_metrics_never_touches_a_file_of_another_kind(tmp_path, name):
    (tmp_path / "rows.jsonl").write_text(rows := '{"problem": "1 + 1"}\n')
    with pytest.raises(InputError, match="--log-metrics"):
        check_metrics_path(WatchSettings(log_metrics=tmp_path / name))
    with pytest.raises(InputError, match="--log-metrics"):
        train(tmp_path / "run", 1, log_metrics=tmp_path / name)
    assert (tmp_path / "rows.jsonl").read_text() == rows


def test_log_metrics_may_name_the_folders_own_file(tmp_path):
    train(tmp_path, 1, log_metrics=tmp_path / "metrics.jsonl")
    assert outline(tmp_path / "metrics.jsonl") == "start step1 eval1 end"


def test_the_bare_flag_says_where_the_metrics_are(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "pmetal"):
        train(tmp_path, 1, log_metrics=True)
    assert str(tmp_path / "metrics.jsonl") in caplog.text


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_a_run_error(tmp_path):
    (tmp_path / "completions.jsonl").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"completions.jsonl: No space left.*--resume"):
        train(tmp_path, 1)


def test_a_pipe_gets_one_plain_line_a_step(tmp_path, capsys):
    train(tmp_path, 2)
    out, err = capsys.readouterr()
    steps = [line[:22] for line in err.splitlines() if not line.startswith("eval")]
    assert (out, steps) == ("", ["step 1/9  reward 0.500", "step 2/9  reward 0.500"])


@pytest.mark.parametrize(
    ("every", "expected"), [(None, ["23s", "22s", "21s"]), (2, ["43s", "42s", "21s"])]
)
def test_the_time_left_counts_each_step_and_evaluation_that_is_to_come(
    tmp_path, capsys, monkeypatch, every, expected
):
    seconds = []
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    run = RunFacts("grpo", 4, config={"eval_every": every})
    with Reporter(tmp_path, WatchSettings(), run) as reporter:
        for step in range(4):
            if step % (every or 4) == 0:
                seconds.append(20)
                reporter.eval(step, {"eval/accuracy": 0.5})
            seconds.append(1)
            reporter.step({"step": step + 1, "reward": 0.5})
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[-2] for line in lines if line.endswith(" left")] == expected


def test_a_supervised_run_leads_with_loss(tmp_path, capsys):
    with Reporter(tmp_path, WatchSettings(), RunFacts("sft", 1)) as reporter:
        reporter.step({"step": 1, "loss": 2.5, "grad_norm": None, "train/tokens_per_s": 1200})
    assert capsys.readouterr().err == "step 1/1  loss 2.500  1,200 tok/s\n"


def test_the_live_panel_shows_users_text_as_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(stderr := sys.stderr, "isatty", lambda: True)
    run = RunFacts("grpo", 2, config={"model": "[/b]\x1b]0;title\x07"})
    with Reporter(tmp_path, WatchSettings(), run) as reporter:
        reporter.step({"step": 1, "reward": 0.75, "memory/peak_gb": 2.0})
        print("Warning: [/i] stays", file=sys.stderr, flush=True)
    shown = capsys.readouterr().err
    assert sys.stderr is stderr
    assert "\x1b]" not in shown
    for text in ("╭", r"[/b]\x1b]0;title", "Warning: [/i] stays\n", "step 1/2", "0.750", "2.0 GB"):
        assert text in shown


def test_the_live_panel_shows_the_largest_rewards(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 6)) as reporter:
        for step, sign in enumerate([1, 1, 1, -1, -1, -1], 1):
            reporter.step({"step": step, "reward": sign * sys.float_info.max})
    assert "1.8e+308 → -1.8e+308" in capsys.readouterr().err


@pytest.mark.parametrize("connect", [os.pipe, os.openpty])
def test_a_closed_pipe_or_terminal_does_not_stop_the_run(tmp_path, monkeypatch, connect):
    theirs, ours = connect()
    with os.fdopen(ours, "w") as stream, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stream)
        with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 2)) as reporter:
            os.close(theirs)
            reporter.step({"step": 1, "reward": 0.5})
            print("a warning", file=sys.stderr, flush=True)
            reporter.step({"step": 2, "reward": 0.5})
    assert outline(tmp_path / "metrics.jsonl") == "step1 step2"
