"""Tests the validation of addresses. No test here opens a socket."""

import pytest

from pmetal.config.commands import GrpoSettings
from pmetal.config.resolve import resolve
from pmetal.config.sections import TaskSettings
from pmetal.errors import InputError
from pmetal.rollout.task_app import source
from pmetal.rollout.task_app.addresses import Callback, choose_callback
from pmetal.server.addresses import read_key
from tests.rollout.task_app.apps import train

REMOTE, TUNNEL = "https://app.example", "https://tunnel.example"


def callback(rank=0, ranks=1, **given):
    settings = resolve(GrpoSettings, {"model": "m", "task_url": REMOTE} | given)
    return choose_callback(settings, rank, ranks)


def test_a_remote_app_that_could_not_call_back_exits_2(monkeypatch, tmp_path):
    for name in ("bind", "AppClient"):
        monkeypatch.setattr(source, name, lambda *_: pytest.fail("it would have used the network"))
    result = train(REMOTE, tmp_path)
    assert result.exit_code == 2 and "--callback-url" in result.stderr


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"task_url": "http://localhost:8001/"}, ("127.0.0.1", 0, None)),
        ({"task_url": "http://[::1]:8001", "callback_host": "::1"}, ("::1", 0, None)),
        ({"callback_host": "192.0.2.7"}, ("192.0.2.7", 0, None)),
        ({"callback_host": "localhost:9", "callback_url": f"{TUNNEL}/"}, ("localhost", 9, TUNNEL)),
        (
            {"callback_host": "0.0.0.0", "callback_url": f"{TUNNEL}:9"},
            ("0.0.0.0", 9, f"{TUNNEL}:9"),
        ),
        ({"callback_host": "192.0.2.7, 192.0.2.8", "rank": 1, "ranks": 2}, ("192.0.2.8", 0, None)),
    ],
)
def test_where_to_listen_and_what_to_tell_the_app(given, expected):
    assert callback(**given) == Callback(*expected)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"callback_host": "0.0.0.0"}, "cannot call 0.0.0.0"),
        ({"callback_url": "http://localhost:9"}, "another machine"),
        ({"callback_url": TUNNEL}, "fixed port"),
        ({"callback_url": f"{TUNNEL}:9", "ranks": 2}, "one address for each"),
        ({"callback_host": "a:b"}, "HOST:PORT"),
        ({"task_url": "localhost:8001"}, "http://HOST:PORT"),
        ({"task_url": "http://me:hunter2@localhost"}, "password"),
        ({"task_url": "http://localhost?key=hunter2"}, "query"),
        ({"task_seeds": "5:5"}, "FIRST:END"),
        ({"task_seeds": "1000"}, "FIRST:END"),
        ({"task_eval_seeds": "999:1010"}, "overlaps"),
        ({"eval_dataset": "rows.jsonl"}, "held-out seeds"),
        ({"task_url": None, "dataset": "rows.jsonl", "task_env": "math"}, "need --task-url"),
    ],
)
def test_refusals_name_the_remedy_and_quote_no_secret(given, words):
    with pytest.raises(InputError, match=words) as refusal:
        callback(**given)
    assert "hunter2" not in str(refusal.value)


def test_the_held_out_seeds_follow_the_training_seeds():
    assert TaskSettings(task_seeds="10:14").held_out_seeds == range(14, 78)


def test_a_key_that_cannot_be_a_header_is_refused_unquoted(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "hunter2\nmore")
    with pytest.raises(InputError, match="SOME_KEY") as refusal:
        read_key("SOME_KEY")
    assert "hunter2" not in str(refusal.value)
