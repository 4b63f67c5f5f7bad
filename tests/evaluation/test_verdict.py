import numpy as np
import pytest

from pmetal.evaluation.verdict import on_first_draws, on_held_out
from pmetal.records import ProblemScore


def scores(values, truncated=None):
    cut = np.zeros(len(values)) if truncated is None else truncated
    return [
        ProblemScore(n, float(x), float(c), float(x * c))
        for n, (x, c) in enumerate(zip(values, cut, strict=True))
    ]


@pytest.mark.parametrize("basis", ["held_out", "first_draws"])
def test_of_a_thousand_runs_with_no_gain_few_are_called_improved(basis):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(1000):
        # Problems differ in difficulty, and a task may be nearly impossible or nearly solved.
        rates = random.beta(*random.choice([0.1, 0.5, 3], 2), size=random.integers(24, 60))
        if basis == "held_out":
            change = on_held_out(*(scores(random.binomial(1, rates)) for _ in "ab"), "accuracy")
        else:
            change = on_first_draws(scores(random.binomial(8, rates) / 8), "accuracy")
        verdicts.append(change.verdict)
    assert 0 < verdicts.count("improved") <= 50 and 0 < verdicts.count("worse") <= 50


def test_a_real_gain_is_found_with_its_interval():
    rates = np.linspace(0.1, 0.7, 90)
    drawn = scores(np.random.default_rng(0).binomial(8, rates) / 8)
    change = on_first_draws(drawn, "accuracy")
    assert (
        change.verdict == "improved" and 0.2 < change.interval[0] < 0.4 < change.interval[1] < 0.6
    )
    assert on_first_draws(drawn[::-1], "accuracy").verdict == "worse"
    assert on_first_draws(drawn[::-1], "loss").verdict == "improved"


def test_a_few_problems_or_repeated_ones_are_too_few_to_tell():
    repeated = [ProblemScore(n % 5, n / 100) for n in range(100)]
    for change in (
        on_first_draws(repeated, "reward"),
        on_held_out(scores([0] * 7), scores([1] * 7), "reward"),
    ):
        assert change.verdict == "unclear" and change.sentence.startswith("Too few")


@pytest.mark.parametrize(("right_after", "gain"), [(20, 0.25), (40, 0.75)])
def test_the_gain_from_fewer_cut_off_answers_is_told_apart(right_after, gain):
    before = scores([1] * 10 + [0] * 30, [0] * 20 + [1] * 20)  # half of the finished are right
    change = on_held_out(before, scores([1] * right_after + [0] * (40 - right_after)), "accuracy")
    assert (change.gain, change.from_truncation) == (gain, 0.25)
    assert "cut off would alone give +0.25" in change.sentence


def test_the_sentence_has_one_precision_and_says_why_an_interval_above_0_is_unclear():
    change = on_held_out(scores([0] * 50), scores([1] * 5 + [0] * 45), "accuracy")
    assert change.verdict == "unclear"
    assert "by +0.10 (95% interval +0.01 to +0.19)" in change.sentence
    assert change.sentence.endswith("The test does not rule out chance (p = 0.06).")
