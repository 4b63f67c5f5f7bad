import itertools
import statistics

import numpy as np
import pytest

from pmetal.evaluation.stats import interval, mean_interval, paired_p_value, pass_at


def test_with_one_sample_the_interval_is_wilsons():
    assert interval([1] * 81 + [0] * 182, 1) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0] * 20, 1) == pytest.approx((0, 0.1611), abs=1e-4)
    assert interval([1], 1) == pytest.approx((0.2065, 1), abs=1e-4)


def test_samples_that_always_agree_do_not_narrow_the_interval():
    assert interval([1, 0, 0, 1, 1], 64) == pytest.approx(interval([1, 0, 0, 1, 1], 1))


@pytest.mark.parametrize("difficulty", [(0.2, 0.2), (0.3, 3), (20, 20)])
def test_the_interval_covers_the_true_accuracy(difficulty):
    random, truth = np.random.default_rng(0), difficulty[0] / sum(difficulty)
    draws = random.binomial(8, random.beta(*difficulty, (1000, 40))) / 8
    bounds = [interval(accuracies, 8) for accuracies in draws.tolist()]
    assert 0.92 < statistics.fmean(low <= truth <= high for low, high in bounds) < 0.98


def test_pass_at_k_is_the_mean_over_all_subsets():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([1] * right + [0] * (6 - right), k)
        assert pass_at(k, right, 6) == pytest.approx(statistics.fmean(map(any, subsets)))


@pytest.mark.parametrize("gains", [[], [0, 0], [1] * 7 + [-1], [4, -1, 2, 0, 3, -2, 1], [-4, -3]])
def test_the_p_value_counts_every_choice_of_signs(gains):
    totals = map(sum, itertools.product(*((gain, -gain) for gain in gains)))
    expected = statistics.fmean(abs(total) >= abs(sum(gains)) for total in totals)
    assert paired_p_value(gains) == pytest.approx(expected)


def test_many_samples_of_one_problem_prove_nothing():
    assert paired_p_value([64, 0, 0, 0]) == 1


@pytest.mark.parametrize(("count", "t"), [(2, 12.7062), (10, 2.2622), (1000, 1.9623)])
def test_rewards_on_any_scale_get_students_interval(count, t):
    low, high = mean_interval([100 + 3 * (-1) ** n for n in range(count)])
    assert (low + high) / 2 == pytest.approx(100)
    assert (high - 100) * (count - 1) ** 0.5 / 3 == pytest.approx(t, abs=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 0.37, 1e25])
def test_the_p_value_does_not_depend_on_the_rewards_scale(scale):
    gains = [4, 2, 2, -1, 0, 1, 4, 2]
    assert paired_p_value([gain * scale for gain in gains]) == paired_p_value(gains) < 0.1
