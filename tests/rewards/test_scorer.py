import asyncio
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from pmetal.config.sections import RewardSettings
from pmetal.errors import InputError, RunError
from pmetal.records import Problem, Score, ScoredGroup
from pmetal.rewards import worker
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.failures import FailureStreak
from pmetal.rewards.scorer import Scorer
from tests.rewards.groups import ORIGIN, group, scorer_of, scores, totals


def obedient():
    """Returns a reward that does what each completion says. A closure is pickled by value."""

    def obey(completions, log_extra, log_metric, trainer_state, **rest):
        values = []
        for text in completions:
            if text == "raise":
                raise KeyError("no such thing")
            if text == "hang":
                time.sleep(60)
            if text == "exit":
                sys.exit(3)
            if text == "crash":
                os._exit(3)
            if text == "only-one":
                return [1.0]
            if text != "skip":
                number = isinstance(text, str) and text not in ("word", "none")
                values.append(float(text) if number else "word" if text == "word" else None)
        log_extra("seen", [rest | {"completions": completions} | vars(trainer_state)] * len(values))
        log_extra("odd", [float("nan")] * len(values))
        log_metric("size", 1)
        log_metric("size", 2)
        return values

    return obey


@pytest.fixture(scope="module")
def scorer():
    with scorer_of(obedient(), reward_timeout=0.5) as scorer:
        scorer.check([Problem("q", columns={"level": 1}), Problem("q", columns={"hint": "h"})])
        yield scorer


def test_a_function_is_called_once_a_group_as_trl_calls_it(scorer):
    scored = scorer.submit(group("1", "2", columns={"prompt": "p", "level": 3}), 5, 9).result()
    assert [score.total for score in scored.scores] == [1, 2]
    assert scored.metrics == {"size": 1.5}
    assert scored.scores[1].extra == {
        "odd": None,
        "seen": {
            "prompts": ["Solve it."] * 2,
            "completions": ["1", "2"],
            "completion_ids": [[49], [50]],
            "level": [3, 3],
            "hint": [None, None],
            "global_step": 4,
            "max_steps": 9,
        },
    }


def test_a_conversation_is_given_as_messages(scorer):
    messages = [{"role": "user", "content": "Hi"}]
    seen = scores(scorer, group("1", prompt=messages))[0].extra["seen"]
    assert seen["prompts"] == [messages]
    assert seen["completions"] == [[{"role": "assistant", "content": "1"}]]


def echo():
    def echo(prompts, completions, log_extra):
        log_extra("seen", zip(prompts, completions, strict=True))
        return [0] * len(completions)

    return echo


def test_text_prompts_give_strings_until_any_checked_row_is_a_conversation():
    problem = Problem("Hi", system="Be brief.")
    with_system = replace(group("1"), problem=problem)
    with scorer_of(echo()) as scorer:
        scorer.check([problem])
        assert scorer.reward_input == "strings"
        assert scores(scorer, with_system)[0].extra["seen"] == ["Hi", "1"]
        scorer.check([Problem([{"role": "user", "content": "Held out"}])])
        scorer.check([problem])
        assert scorer.reward_input == "messages"
        assert scores(scorer, with_system)[0].extra["seen"] == [
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            [{"role": "assistant", "content": "1"}],
        ]
    with scorer_of("format") as scorer:
        assert scorer.reward_input is None


def test_a_task_app_gives_messages():
    with Scorer(choose_rewards(RewardSettings(reward=[echo()]), has_gold=False, task=True)) as task:
        assert task.reward_input == "messages"


def test_a_function_that_expects_messages_is_told_of_the_flag_that_gives_them():
    def length(completions):
        return [len(turns[0]["content"]) for turns in completions]

    with scorer_of(length) as scorer:
        assert "--reward-messages" in scores(scorer, group("abc"))[0].failures["length"]
    with scorer_of(length, reward_messages=True) as scorer:
        assert totals(scorer, group("abc")) == [3]


def test_format_rewards_alone_have_to_be_named():
    with pytest.raises(InputError, match=r"--response-column.*--reward format"):
        choose_rewards(RewardSettings(), has_gold=False, reasoning=True)
    assert choose_rewards(RewardSettings(reward=["format"]), has_gold=False, reasoning=True)


def test_the_task_total_leaves_out_length_and_format_terms():
    rewards = choose_rewards(RewardSettings(), has_gold=True, reasoning=True, overlong=(10, 0.5))
    with Scorer(rewards) as scorer:
        short, long = scores(scorer, group("5", "I am sure that it is 5", gold="4"))
    assert short.total > long.total and short.task_total == long.task_total == 0


def test_secrets_are_masked_before_a_message_is_truncated(monkeypatch, capfd):
    key = "sk-0123456789abcdef"
    monkeypatch.setenv("JUDGE_API_KEY", key)

    def judge(completions, log_extra):
        print(f"calling with {key}")
        if completions == ["raise"]:
            raise RuntimeError("." * 293 + key)
        log_extra("request", [{"key": key}])
        return ["." * 52 + key]

    with scorer_of(judge) as scorer:
        found = [scores(scorer, group(text))[0] for text in ("raise", "return")]
    assert all(".***" in score.failures["judge"] for score in found)
    assert found[1].extra == {"request": {"key": "***"}}
    assert "sk-" not in f"{found}{capfd.readouterr()}"


def test_a_killed_worker_costs_no_score(tmp_path):
    def killed_once(completions):
        if not (mark := tmp_path / completions[0]).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [1] * len(completions)

    with scorer_of(killed_once) as scorer:
        assert totals(scorer, group("a")) + totals(scorer, group("b", "c")) == [1, 1, 1]


def test_a_group_that_times_out_keeps_the_scores_that_its_completions_get_alone():
    def slow_on_many(completions):
        time.sleep(60 * (len(completions) > 1))
        return [float(completions[0])]

    with scorer_of(slow_on_many, reward_timeout=0.5) as scorer:
        assert totals(scorer, group("1", "2")) == [1, 2]


def test_none_is_not_a_failure(scorer):
    found = scores(scorer, group("1", "none"))
    assert [(score.total, score.failures) for score in found] == [(1, {}), (None, {})]


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ("raise", "KeyError: 'no such thing' ("),
        ("hang", "timed out after 0.5 s"),
        ("exit", "SystemExit"),
        ("crash", "died (status 3)"),
        ("nan", "returned nan"),
        ("word", "returned 'word'"),
        ("skip", "returned 0 values for 1"),
    ],
)
def test_a_failure_leaves_out_only_the_completion_at_fault(scorer, order, cause):
    first, failed, last = scores(scorer, group("1", order, "3"))
    assert (first.total, failed.total, last.total) == (1, None, 3)
    assert failed.failures["obey"].startswith(ORIGIN) and cause in failed.failures["obey"]


def test_a_fault_that_shows_only_in_a_group_fails_the_group_with_few_warnings(scorer, caplog):
    for _ in range(10):
        found = scores(scorer, group("only-one", "only-one"))
        assert all("1 values for 2" in score.failures["obey"] for score in found)
    assert len(caplog.records) <= 3


def test_time_in_the_queue_does_not_count_and_seconds_add_up(caplog):
    def slow(completions):
        time.sleep(0.2)
        return [None, 1]

    started = time.perf_counter()
    with scorer_of(slow, "format@2", reward_timeout=0.7) as scorer:
        futures = [scorer.submit(group("A: 1", "A: 1"), 1, 1) for _ in range(5)]
        assert not futures[-1].done()
        scored = [future.result() for future in futures]
    assert {tuple(score.total for score in one.scores) for one in scored} == {(0.5, 1.5)}
    assert 1.0 <= sum(one.seconds for one in scored) <= time.perf_counter() - started
    assert not caplog.records


def test_async_calls_overlap_and_a_hang_spares_the_others(caplog):
    arrived = []

    async def meet(completions):
        arrived.append(completions)
        if completions == ["block"]:
            time.sleep(60)
        while completions == ["meet"] and len(arrived) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        return [1]

    def run(*texts):
        futures = [scorer.submit(group(text), 1, 1) for text in texts]
        return [future.result().scores[0].total for future in futures]

    with scorer_of(meet, reward_timeout=0.5) as scorer:
        assert run("meet", "meet", "meet") == [1, 1, 1]
        assert run("fine", "block", "fine") == [1, None, 1]
    assert [ORIGIN in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.usefixtures("few_open_files")
def test_a_function_may_open_more_than_a_macs_256_files():
    def judge(completions):
        return [len([os.open(os.devnull, os.O_RDONLY) for _ in range(300)])]

    with scorer_of(judge) as scorer:
        assert totals(scorer, group("a")) == [300]


def test_a_death_is_noticed_at_once_whatever_error_the_socket_gives(monkeypatch):
    receive = worker.receive

    async def as_on_a_mac(reader):
        try:
            return await receive(reader)
        except EOFError:
            raise OSError(errno.ENOTCONN, "Socket is not connected") from None

    monkeypatch.setattr(worker, "receive", as_on_a_mac)
    with scorer_of(obedient(), reward_timeout=5) as scorer:
        assert "died (status 3)" in scores(scorer, group("crash"))[0].failures["obey"]


def test_a_file_imports_its_neighbours_and_prints_to_stderr(tmp_path, capfd):
    (tmp_path / "neighbour.py").write_text("VALUE = 7\n")
    (tmp_path / "mine.py").write_text(
        "import signal, neighbour\n"
        "def f(completions, **_):\n"
        "    signal.signal(signal.SIGALRM, print)  # as math-verify does: main thread only\n"
        "    print('noise')\n"
        "    return [neighbour.VALUE]\n"
    )
    with scorer_of(f"{tmp_path}/mine.py:f@2") as scorer:
        assert totals(scorer, group("a")) == [14]
    assert capfd.readouterr() == ("", "noise\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_package", r"ModuleNotFoundError.*mine.py line 1"),
        ("def g(): ...", "no function f. It has: g"),
        ("def f(completions, answr): ...", r"'answr'.*answer"),
    ],
)
def test_the_check_refuses_a_function_that_cannot_run(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with scorer_of(f"{tmp_path}/mine.py:f") as scorer, pytest.raises(InputError, match=message):
        scorer.check([Problem("q", columns={"answer": 1})])


def test_a_closure_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"file\.py:function"):
        scorer_of(lambda completions: [lock.locked()])


def test_only_steady_failure_ends_a_run():
    def step(*failed):
        found = [Score(None, failures={"judge": "f line 2: Oops"} if f else {}) for f in failed]
        return [ScoredGroup(group(), tuple(found))]

    streak = FailureStreak()
    for failed in [(1, 1), (1, 1), (0, 0), *[(1, 0, 0)] * 5, (1, 1), (), (1, 0)]:
        streak.observe(step(*failed))
    with pytest.raises(RunError, match=r"judge.*f line 2: Oops"):
        streak.observe(step(1, 1))


@pytest.mark.parametrize(("name", "flags"), [("judge", ["--reward-timeout"]), ("accuracy", [])])
def test_more_time_is_advised_only_where_a_flag_gives_it(name, flags):
    streak, step = FailureStreak(), [ScoredGroup(group(), (Score(None, failures={name: "slow"}),))]
    streak.observe(step)
    streak.observe(step)
    with pytest.raises(RunError) as error:
        streak.observe(step)
    assert [word for word in str(error.value).split() if word.endswith("-timeout")] == flags


# The script has no main guard. Its reward starts a process, and then hangs holding the GIL.
SCRIPT = """
import json, os, re, signal, subprocess, sys
from tests.rewards.groups import group, scorer_of, totals

def reward(completions):
    if completions == ["hang"]:
        subprocess.Popen(["sleep", "60"])
        print("hanging")
        re.match("(a+)+$", "a" * 99 + "b")
    return [os.getpid()]

signal.signal(signal.SIGINT, lambda *_: None)
signal.signal(signal.SIGHUP, lambda *_: None)
with scorer_of(reward, "accuracy") as scorer:
    before = totals(scorer, group("4", gold="4"))
    os.killpg(0, signal.SIGINT)
    os.killpg(0, signal.SIGHUP)
    same_worker = totals(scorer, group("4", gold="4")) == before
    print(json.dumps([same_worker, sorted({"sympy", "mlx.core"} & set(sys.modules))]), flush=True)
    scorer.submit(group("hang"), 1, 1)
    input()
"""


@pytest.mark.parametrize("ending", ["return", "SIGKILL"])
def test_a_plain_script_leaves_no_process_behind(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        assert json.loads(script.stdout.readline()) == [True, []]
        assert "hanging\n" in iter(script.stderr.readline, "")
        descendants = psutil.Process(script.pid).children(recursive=True)
        if ending == "SIGKILL":
            script.send_signal(signal.SIGKILL)
        rest, _ = script.communicate("\n", timeout=20)  # the pipes close when all have gone
    assert rest == ""
    assert len(descendants) == 3  # the worker, its watchdog and its child
    deadline = time.monotonic() + 5
    while any(map(_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


# The reward suspends the trainer for longer than the time-out, as a sleeping laptop does.
SUSPENDED = """
import os, signal, subprocess, time
from tests.rewards.groups import group, scorer_of, totals

def reward(completions):
    if completions == ["suspend"]:
        os.kill(os.getppid(), signal.SIGSTOP)
        time.sleep(1.2)
        os.kill(os.getppid(), signal.SIGCONT)
        time.sleep(0.1)
    print("from Python")
    subprocess.run(["echo", "from a child"], check=True)
    return [1]

with scorer_of(reward, reward_timeout=1) as scorer:
    print(totals(scorer, group("print")) + totals(scorer, group("suspend")))
"""


def test_neither_a_closed_stderr_nor_a_suspension_fails_a_reward():
    reader, closed = os.pipe()
    os.close(reader)
    script, root = [sys.executable, "-c", SUSPENDED], Path(__file__).parents[2]
    result = subprocess.run(script, cwd=root, stdout=subprocess.PIPE, stderr=closed, check=False)
    os.close(closed)
    assert (result.returncode, result.stdout) == (0, b"[1.0, 1.0]\n")


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
