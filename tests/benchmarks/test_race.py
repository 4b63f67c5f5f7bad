import math

import pytest

from benchmarks.race import Curve
from benchmarks.trainers.job import ANSWER_TOKENS, last_number


@pytest.mark.parametrize(
    ("accuracies", "seconds"),
    [([0.1, 0.3, 0.7, 0.4], 15), ([0.6, 0.2, 0.7, 0.7], 0), ([0.1, 0.4, 0.4, 0.4], math.inf)],
)
def test_the_time_to_an_accuracy_is_that_of_its_first_crossing(accuracies, seconds):
    assert Curve("trl", 0, 0, [0, 10, 20, 30], accuracies).seconds_to(0.5) == pytest.approx(seconds)


def test_only_a_finished_answer_with_the_right_last_number_is_rewarded():
    texts = ["5 + 7 = 12", "12 is not 13", "twelve", "5 + 7 = 12"]
    ids = [[1], [1], [1], [1] * ANSWER_TOKENS]
    assert last_number(texts, ids, ["12"] * 4) == [1, 0, 0, 0]
