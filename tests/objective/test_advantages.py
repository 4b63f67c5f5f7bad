import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmetal.objective.advantages import advantages, is_informative
from pmetal.records import Score, ScoredGroup
from tests.objective.steps import of_lengths


def test_the_divisor_is_the_sample_deviation_plus_epsilon():
    assert advantages([0, 1, 2]) == pytest.approx([-1 / 1.0001, 0, 1 / 1.0001], abs=1e-12)


def test_unscaled_advantages_are_distances_from_the_mean():
    assert advantages([0, 1, 5], scale=False) == [-2, -1, 3]


def test_an_unscored_completion_does_not_count_as_zero():
    assert advantages([1, None, 1]) == [0, None, 0]
    assert advantages([1, None, 3], scale=False) == [-1, None, 1]


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("totals", [[0.35] * 8, [0.1 + 0.2, 0.3], [1e9 / 3] * 7, [0, 0], [4]])
def test_equal_rewards_give_exactly_no_advantage(totals, scale):
    assert advantages(totals, scale) == [0] * len(totals)


def test_a_group_with_one_score_or_none_has_no_advantage():
    assert advantages([None, 2.5]) == [None, 0]
    assert advantages([None, None]) == [None, None]


def test_the_largest_rewards_give_the_same_advantages_as_small_ones():
    lowest = -sys.float_info.max
    assert advantages([lowest, 1, lowest, 1]) == pytest.approx([-(0.75**0.5), 0.75**0.5] * 2)
    assert advantages([lowest, 0, lowest, 0], scale=False) == [lowest / 2, -lowest / 2] * 2


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=8))
def test_any_finite_rewards_give_finite_scaled_advantages(totals):
    assert all(map(math.isfinite, advantages(totals)))
    assert not any(map(math.isnan, advantages(totals, scale=False)))


def test_a_small_real_difference_is_kept():
    worse, better = advantages([1.0, 1.000001])
    assert worse < 0 < better


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=8), st.integers(-1000, 1000))
def test_advantages_sum_to_zero_and_ignore_a_common_offset(totals, offset):
    plain = advantages(totals)
    assert sum(plain) == pytest.approx(0, abs=1e-9)
    assert advantages([total + offset for total in totals]) == pytest.approx(plain, abs=1e-9)


@pytest.mark.parametrize(
    ("scores", "informative"),
    [
        ([Score(1, {"accuracy": 1}), Score(0, {"accuracy": 0})], True),
        ([Score(1.2, {"accuracy": 1}), Score(1.1, {"accuracy": 1})], False),
        ([Score(0.2, {"accuracy": 0}), Score(0.1, {"accuracy": 0})], False),
        ([Score(1, {"accuracy": 1}), Score(None, {"accuracy": 0})], False),
        ([Score(t, {"accuracy": None}, task_total=t) for t in (0.2, 0.1)], True),
        ([Score(0.2, task_total=0.2), Score(0.1, task_total=0.1)], True),
        ([Score(0.2, task_total=0.2), Score(0.2, task_total=0.2)], False),
        ([Score(0, task_total=0), Score(-0.5, {"overlong": -0.5}, task_total=0)], False),
        ([Score(0, {"overlong": 0}), Score(-0.5, {"overlong": -0.5})], False),
    ],
)
def test_dynamic_sampling_goes_by_accuracy_or_else_by_the_tasks_rewards(scores, informative):
    assert is_informative(ScoredGroup(of_lengths(1, 1), tuple(scores))) is informative
