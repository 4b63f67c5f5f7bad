import math
import random
from statistics import NormalDist

import pytest

from pmetal.engine.engine import Engine
from pmetal.errors import InputError
from pmetal.training.update import Updater
from tests.training import runs
from tests.training.runs import result, resume, start
from tests.training.test_rollout_buffer import tied, trained_on, values

pytestmark = pytest.mark.usefixtures("on_cpu")

LIMIT = 48
RUN = {"partial_rollouts": True, "max_completion_length": LIMIT, "max_steps": 8}


def length_of(key):
    """A log-normal with a long tail, as real completions' lengths have."""
    quantile = NormalDist().inv_cdf(random.Random(key).random())
    return min(LIMIT, max(1, round(8 * math.exp(0.9 * quantile))))


@pytest.fixture(autouse=True)
def skewed_lengths(monkeypatch):
    """Ends each sequence at a length that depends only on its request."""
    append = Engine._append

    def append_and_stop(self, seq, token, logprob):
        self._stop_ids = {token} if len(seq.ids) + 1 == length_of(seq.request.key) else ()
        append(self, seq, token, logprob)

    monkeypatch.setattr(Engine, "_append", append_and_stop)
    runs.use_reward(monkeypatch, runs.first)


def lengths(folder):
    return [line["length"] for line in runs.lines(folder, name="completions.jsonl")]


def test_the_same_tokens_take_far_fewer_passes(tmp_path):
    start(tmp_path / "partial", **RUN | {"max_steps": 12})
    start(tmp_path / "whole", **RUN | {"max_steps": 12, "partial_rollouts": False})

    assert trained_on(tmp_path / "partial") == trained_on(tmp_path / "whole")
    assert lengths(tmp_path / "partial") == lengths(tmp_path / "whole")  # none is cut or dropped
    partial, whole = (
        sum(values(tmp_path / name, "rollout/forward_passes")) for name in ("partial", "whole")
    )
    assert partial < 0.6 * whole
    assert set(values(tmp_path / "whole", "rollout/stale_tokens")) == {0}


@pytest.mark.parametrize("age", [1, 3])
def test_stale_tokens_are_counted_and_keep_their_samplers_log_probs(tmp_path, monkeypatch, age):
    updates, sampled_in, expected = [-1], {}, []
    append, restart, step = Engine._append, Engine.restart, Updater.step

    def note_version(self, seq, token, logprob):
        sampled_in[logprob] = updates[0]
        append(self, seq, token, logprob)

    def count_update(self, policy_version):
        restart(self, policy_version)  # which reads the pass that the old weights ran
        updates[0] += 1

    def count_stale(self, batches, number):
        turns = [sample.completion.turns[0] for sample in batches[0]]
        ages = [number - 1 - sampled_in[logprob] for turn in turns for logprob in turn.logprobs]
        expected.append((max(ages), sum(map(bool, ages)) / len(ages)))
        return step(self, batches, number)

    monkeypatch.setattr(Engine, "_append", note_version)
    monkeypatch.setattr(Engine, "restart", count_update)
    monkeypatch.setattr(Updater, "step", count_stale)
    start(tmp_path, **RUN, max_policy_age=age)

    ages, shares = values(tmp_path, "policy_age"), values(tmp_path, "rollout/stale_tokens")
    assert ages == [oldest for oldest, _ in expected] and 0 < max(ages) <= age
    assert shares == pytest.approx([share for _, share in expected])
    assert any(0 < share < 1 for share in shares)
    gaps = values(tmp_path, "sampling/logp_diff_mean")
    assert [gap > 1e-4 for gap in gaps] == [share > 0 for share in shares]


def test_a_prompt_that_comes_again_is_prefilled_under_newer_weights(tmp_path):
    runs.write_rows(tmp_path / "rows.jsonl", count=1)
    prefixes, submit = [], Engine.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "submit", lambda *a: prefixes.append(submit(*a)) or prefixes[-1])
        start(tmp_path, **RUN)
    versions = [seq.prefix.policy_version for seq in prefixes[::12]]
    assert versions == [0, 0, 0, 1, 2, 3, 4, 5]


def test_evaluation_leaves_the_unfinished_sequences_alone(tmp_path):
    held_out = runs.write_rows(tmp_path / "held.jsonl", 3, first=50)
    start(tmp_path / "plain", **RUN | {"max_steps": 4})
    start(tmp_path / "evaluated", **RUN | {"max_steps": 4}, eval_dataset=held_out, eval_every=1)
    assert result(tmp_path / "plain") == result(tmp_path / "evaluated")


@pytest.mark.parametrize("async_rewards", [False, True])
def test_a_run_that_dies_resumes_with_each_problem_once(tmp_path, monkeypatch, async_rewards):
    step = Updater.step

    def die_in_step_4(self, batches, number):
        if number == 4:
            raise SystemExit
        return step(self, batches, number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Updater, "step", die_in_step_4)
        start(tmp_path / "parts", **RUN, async_rewards=async_rewards, checkpoint_every=2)
    resume(tmp_path / "parts")
    start(tmp_path / "whole", **RUN, async_rewards=async_rewards)

    assert trained_on(tmp_path / "parts") == [[n, n + 1, n + 2] for n in range(0, 24, 3)]
    assert lengths(tmp_path / "parts") == lengths(tmp_path / "whole")
    assert max(values(tmp_path / "parts", "policy_age")) <= 2 + async_rewards


def test_dynamic_sampling_replaces_a_dropped_group_in_a_later_step(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, tied({1}))
    start(tmp_path, **RUN | {"max_steps": 4}, dapo=True, num_generations=2, overlong_fraction=0)
    assert trained_on(tmp_path) == [[0, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11, 12]]


def test_the_plan_keeps_the_sequences_through_the_update(tmp_path):
    whole, partial = (
        start(
            tmp_path,
            **RUN | {"partial_rollouts": is_on, "max_completion_length": 2000},
            dry_run=True,
            gradient_checkpointing="on",
        )["memory_plan"]
        for is_on in (False, True)
    )
    assert partial["optimiser_step_gb"] > whole["optimiser_step_gb"] + 0.005


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_policy_age": 0}, "--max-policy-age of 1 or more"),
        ({"max_policy_age": 1, "async_rewards": True}, "--max-policy-age of 2 or more"),
        ({"dataset": None, "task_url": "http://127.0.0.1:9"}, "cannot pause an episode"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        start(tmp_path, **RUN | given)
