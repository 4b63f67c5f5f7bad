import json
import sys

import pytest

from pmetal.config.sections import WatchSettings
from pmetal.errors import InputError
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.reporter import Reporter
from pmetal.reporting.trackers import check_trackers


def train(folder, tracker, rewards, resumed=0):
    run = RunFacts("grpo", 3, resumed, {"model": "tiny"})
    with Reporter(folder, WatchSettings(report_to=[tracker]), run) as reporter:
        for step, reward in enumerate(rewards, resumed + 1):
            reporter.step({"step": step, "reward": reward, "kl": None, "loss": float("nan")})
        reporter.eval(step, {"eval/accuracy": 0.5})
        reporter.end({"ok": True})


def test_tensorboards_reader_finds_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, "tensorboard", [0.25, 0.5, 9.0])
    train(tmp_path, "tensorboard", [0.75], resumed=2)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["eval/accuracy", "reward"]
    assert [(e.step, e.value) for e in events.Scalars("reward")] == [(1, 0.25), (2, 0.5), (3, 0.75)]


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_extra_is_named(name, monkeypatch):
    check_trackers(WatchSettings(report_to=[name]))
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"\[{name}\] extra"):
        check_trackers(WatchSettings(report_to=[name]))


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_trackers_failure_warns_once_and_the_run_goes_on(tmp_path, monkeypatch, caplog, method):
    monkeypatch.setattr(f"pmetal.reporting.trackers._TensorBoard.{method}", lambda *_: 1 / 0)
    train(tmp_path, "tensorboard", [0.25, 0.5])
    assert caplog.text.count("tensorboard failed") == 1
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 4


@pytest.mark.slow
def test_the_wandb_client_records_the_metrics_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for probe in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB__DISABLE_{probe}", "true")
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    import wandb

    try:
        train(tmp_path, "wandb", [0.25, 0.5])
    finally:
        wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in wandb_records(path.read_bytes())
        if record.HasField("history")
    ]
    assert [{k: v for k, v in row.items() if k[0] != "_"} for row in rows] == [
        {"step": 1, "reward": 0.25},
        {"step": 2, "reward": 0.5},
        {"step": 2, "eval/accuracy": 0.5},
    ]


def wandb_records(content):
    """Parses a LevelDB log block: a 7-byte header, then entries of (CRC, length, kind, record)."""
    from wandb.proto.wandb_internal_pb2 import Record

    assert len(content) < 32768
    offset = 7
    while offset < len(content):
        end = offset + 7 + int.from_bytes(content[offset + 4 : offset + 6], "little")
        yield Record.FromString(content[offset + 7 : end])
        offset = end
