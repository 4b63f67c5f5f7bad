import random

import pytest

from pmetal.config.sections import WatchSettings
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.health import Health
from pmetal.reporting.reporter import Reporter
from tests.reporting.synthetic import learning_step, scored_group

ZERO_VARIANCE = {"frac_reward_zero_std": 1.0}
ACCURACY = "rewards/accuracy/mean"
GAP = {"sampling/logp_diff_mean": 0.3}


def warnings_of(steps, config=None, groups=()):
    health = Health(config or {})
    return [warning for metrics in steps for warning in health.observe(metrics, groups)]


@pytest.mark.parametrize(
    ("metrics", "config", "said", "unsaid"),
    [
        ({**ZERO_VARIANCE, ACCURACY: 0.0}, {}, "all wrong", "all right"),
        ({**ZERO_VARIANCE, ACCURACY: 1.0}, {}, "all right", "all wrong"),
        ({**ZERO_VARIANCE, ACCURACY: 0.5}, {}, "--num-generations", "all wrong"),
        ({**ZERO_VARIANCE, ACCURACY: 0.5}, {"dynamic_sampling": True}, "--temperature", "--dapo"),
        ({"frac_reward_zero_std": 0.95, ACCURACY: 0.01}, {}, "nearly every", "all right"),
        (ZERO_VARIANCE, {}, "--reward", "all wrong"),
        ({"completions/clipped_ratio": 0.8}, {}, "--max-completion-length", "None"),
        (GAP, {"grpo_kv_bits": 2, "max_policy_age": 1}, "--grpo-kv-bits", "--max-policy-age"),
        (GAP, {"async_rewards": True, "max_policy_age": 3}, "--max-policy-age", "--grpo-kv-bits"),
        ({"rewards/format/mean": 0.0}, {}, "--reasoning-rewards", "pmetal train"),
        ({"rewards/format/mean": 0.0}, {"reasoning_rewards": True}, "pmetal train", "--reasoning"),
    ],
)
def test_a_fault_is_named_once_with_its_flag(metrics, config, said, unsaid):
    assert not warnings_of([metrics] * 2, config)
    [warning] = warnings_of([metrics] * 30, config)
    assert said in warning
    assert unsaid not in warning


def test_zero_variance_groups_that_dapo_replaces_get_no_warning():
    mostly_equal = {"frac_reward_zero_std": 0.92, ACCURACY: 0.02}
    assert not warnings_of([mostly_equal | {"dynamic_sampling/kept_groups": 3}] * 30)
    assert warnings_of([mostly_equal | {"dynamic_sampling/kept_groups": 0}] * 30)


@pytest.mark.parametrize("accuracy", [None, 0.0, 0.5, 1.0])
def test_the_length_limit_is_named_first_when_nearly_all_completions_are_cut_off(accuracy):
    metrics = {**ZERO_VARIANCE, ACCURACY: accuracy, "completions/clipped_ratio": 0.95}
    first, second = warnings_of([metrics] * 3)
    assert "truncated" in first and second.endswith("Raise --max-completion-length.")


def test_truncation_is_named_unless_the_first_steps_end_it():
    def steps(*shares):
        return [{"completions/clipped_ratio": share} for share in shares]

    assert not warnings_of(steps(0.85, 0.8, 0.7, 0.5, 0.3, *[0.1] * 20))
    [warning] = warnings_of(steps(0.85, 0.8, 0.7, *[0.5] * 7))
    assert warning.startswith("58% of the last 10 steps'")
    health = Health({}, total_steps=4)
    assert [len(health.observe(metrics)) for metrics in steps(*[0.6] * 4)] == [0, 0, 0, 1]


def test_identical_samples_name_what_narrows_the_sampler():
    [warning] = warnings_of([{}] * 5, {"top_p": 0.1, "top_k": 0}, [scored_group("aa", [0, 0])])
    assert warning.endswith("Raise --temperature or --top-p.")


def test_entropy_has_to_fall_to_collapse():
    assert not warnings_of([{"entropy": 0.02}] * 30)
    falling = [{"entropy": 1.0}] * 3 + [{"entropy": 0.02}] * 30
    [warning] = warnings_of(falling)
    assert warning.endswith("Lower --learning-rate, or raise --beta.")
    assert "--epsilon-high" in warnings_of(falling, {"updates_per_step": 4})[0]


def test_a_format_reward_that_was_once_earned_gets_no_warning():
    assert not warnings_of([{"rewards/format/mean": value} for value in [0.1] + [0.0] * 20])


def test_a_run_that_learns_gets_no_warning():
    health, rng = Health({}), random.Random(0)
    assert not any(health.observe(*learning_step(step, 40, rng)[:2]) for step in range(1, 41))


def test_the_reporter_logs_the_warnings(tmp_path, caplog):
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 5)) as reporter:
        for step in range(1, 6):
            reporter.step({"step": step, "entropy": None, **ZERO_VARIANCE})
    assert caplog.text.count("No reward spread") == 1
