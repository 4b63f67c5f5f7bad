import asyncio
import random
import threading

import pytest

from pmetal.errors import RunError
from pmetal.objective.presets import PRESETS
from pmetal.rewards.reward import Verdict
from pmetal.training.rollout_buffer import MAX_ROUNDS
from pmetal.training.update import Updater
from tests.training import runs
from tests.training.runs import logged_steps, result, resume, start

QUICK = {"max_completion_length": 1, "num_generations": 2, "overlong_fraction": 0}


def values(folder, name):
    return [line[name] for line in runs.lines(folder, "step")]


def trained_on(folder):
    """The draws of each step."""
    steps = {}
    for line in runs.lines(folder, name="completions.jsonl"):
        steps.setdefault(line["step"], {})[line["group"]] = None
    return [list(groups) for groups in steps.values()]


def tied(draws):
    async def score(group, step):
        return [0, 0] if group.draw.number in draws else [0, 1]

    return score


@pytest.mark.parametrize("age", [0, 1, 3])
@pytest.mark.usefixtures("on_cpu")
def test_policy_versions_follow_the_lag_whatever_the_timing(tmp_path, monkeypatch, age):
    def run(name, delay):
        versions = set()

        async def score(group, step):
            versions.add((step, group.policy_version))
            await asyncio.sleep(delay())
            return await runs.low_ids(group, step)

        runs.use_reward(monkeypatch, score)
        start(tmp_path / name, async_rewards=True, max_policy_age=age, max_steps=5)
        assert versions == {(n, max(0, n - 1 - age)) for n in range(1, 6 + age)}
        assert values(tmp_path / name, "policy_age") == [min(age, n) for n in range(5)]
        return result(tmp_path / name)

    jitter = random.Random(age)
    assert run("prompt", lambda: 0) == run("erratic", lambda: jitter.uniform(0, 0.08))
    # The label is true: the sampler differs from the trainer just where it is older.
    gaps = values(tmp_path / "prompt", "sampling/logp_diff_mean")
    assert [gap > 1e-3 for gap in gaps] == [min(age, n) > 0 for n in range(5)]


def test_updates_go_on_while_later_groups_are_scored(tmp_path, monkeypatch):
    updated, update = threading.Event(), Updater.step

    async def score(group, step):
        assert step == 1 or await asyncio.to_thread(updated.wait, 20)
        return [0, 1]

    runs.use_reward(monkeypatch, score)
    monkeypatch.setattr(Updater, "step", lambda *given: (update(*given), updated.set())[0])
    assert start(tmp_path, async_rewards=True, max_steps=2, **QUICK)["ok"]


def test_a_resume_takes_the_buffers_scores_from_the_checkpoint(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, tied({}))
    start(tmp_path, async_rewards=True, max_steps=1, **QUICK)
    runs.use_reward(monkeypatch, tied(range(99)))
    resume(tmp_path, max_steps=3)
    assert values(tmp_path, "reward") == [0.5, 0.5, 0]


def test_dapo_replaces_tied_groups_round_by_round(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, tied({1, 2, 3}))
    start(tmp_path, dapo=True, max_steps=2, **QUICK)
    assert trained_on(tmp_path) == [[0, 4, 5], [6, 7, 8]]
    assert values(tmp_path, "dynamic_sampling/rounds") == [3, 1]
    assert values(tmp_path, "dynamic_sampling/sampled_groups") == [6, 3]
    assert values(tmp_path, "dynamic_sampling/kept_groups") == [3, 3]
    assert values(tmp_path, "reward") == [0.25, 0.5]  # of all that was sampled


def test_dapo_stops_at_its_cap_trains_on_what_it_has_and_says_so_once(
    tmp_path, monkeypatch, caplog
):
    runs.use_reward(monkeypatch, tied(range(1, 99)))
    start(tmp_path, dapo=True, max_steps=2, prompts_per_step=2, **QUICK)
    assert MAX_ROUNDS == 10
    assert values(tmp_path, "dynamic_sampling/rounds") == [10, 10]
    assert values(tmp_path, "dynamic_sampling/sampled_groups") == [11, 20]
    assert trained_on(tmp_path)[0] == [0]
    assert [norm > 0 for norm in values(tmp_path, "grad_norm")] == [True, False]
    assert caplog.text.count("rounds of dynamic sampling, only") == 1
    assert "only 1 of 2 groups" in caplog.text


def test_with_async_rewards_the_shortfall_joins_the_next_sampling(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, tied({1, 2}))
    start(tmp_path, dapo=True, async_rewards=True, max_steps=1, **QUICK)
    resume(tmp_path, max_steps=4)
    assert trained_on(tmp_path) == [[0], [3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 13]]
    assert values(tmp_path, "dynamic_sampling/rounds") == [1] * 4


@pytest.mark.parametrize("async_rewards", [False, True])
def test_steady_failure_ends_with_a_checkpoint_that_a_fixed_reward_resumes(
    tmp_path, monkeypatch, async_rewards
):
    async def breaking(group, step):
        return [Verdict(failure="it broke")] * 2 if step > 1 else [0, 1]

    runs.use_reward(monkeypatch, breaking)
    with pytest.raises(RunError, match=r"low_ids failed.*rows.jsonl line.*broke.*Step 3 is saved"):
        start(tmp_path, max_steps=6, async_rewards=async_rewards, **QUICK)
    assert runs.summary(tmp_path)["ok"] is False
    assert "it broke" in runs.summary(tmp_path)["error"]

    runs.use_reward(monkeypatch, tied({}))
    assert resume(tmp_path)["ok"]
    assert values(tmp_path, "rewards/low_ids/failures") == [0, 6, 6, 0, 0, 0]


def test_a_lone_failure_is_left_out_and_counted(tmp_path, monkeypatch):
    async def stumbling(group, step):
        return [Verdict(failure="once") if group.draw.index == 0 else 1, 0, 1]

    runs.use_reward(monkeypatch, stumbling)
    start(tmp_path, prompts_per_step=7, **QUICK | {"num_generations": 3})
    assert logged_steps(tmp_path) == [1, 2, 3, 4]
    assert values(tmp_path, "rewards/low_ids/failures") == [1] * 4
    assert values(tmp_path, "reward") == [13 / 20] * 4


@pytest.mark.parametrize(
    "given", [*({"algorithm": name} for name in PRESETS), {"async_rewards": True}], ids=str
)
def test_every_preset_learns_a_toy_reward(tmp_path, monkeypatch, given):
    async def score(group, step):
        return [not low for low in await runs.low_ids(group, step)]

    runs.use_reward(monkeypatch, score)
    given |= {"prompts_per_step": 1, "num_generations": 64, "max_completion_length": 1}
    given |= {"lora_r": 8, "learning_rate": 3e-3, "temperature": 0.4, "overlong_fraction": 0}
    start(tmp_path, dataset=runs.write_rows(tmp_path / "one.jsonl", 1), max_steps=8, **given)
    first, *_, last = values(tmp_path, "reward")
    assert first < 0.5 and last > 0.8
