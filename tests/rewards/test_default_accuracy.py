import pytest

from pmetal.config.sections import RewardSettings
from pmetal.errors import InputError
from pmetal.records import Problem
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer

COUNTDOWN = Problem("Use 3, 5 and 8 once each, with + - * /, to make 23.", "23")


def check(*batches):
    with Scorer(choose_rewards(RewardSettings(), has_gold=True)) as scorer:
        return [scorer.check(problems) for problems in batches]


@pytest.mark.parametrize(
    ("prompt", "gold", "columns"),
    [
        (COUNTDOWN.prompt, "23", {}),
        ("Using the numbers [44, 19, 35], create an equation that equals 98.", "98", {}),
        ("Numbers: 50 20 3. Target: 1,003. Give an expression.", "1003", {}),
        ([{"role": "user", "content": "Reach exactly 24 using 1, 2, 3, 4."}], "24", {}),
        ("Bilde aus 3, 5 und 8 die Zahl 23.", "23", {"zahlen": [3, 5, 8]}),
        ("3, 5, 8 -> 23", "23", {"nums": "[3, 5, 8]"}),
        ("Write a sentence that contains the word 'Harbour'.", "harbour", {}),
    ],
)
def test_a_gold_that_is_the_prompts_own_target_is_refused(prompt, gold, columns):
    with pytest.raises(InputError, match=r"rows line 1: .*--reward file.py"):
        check([Problem(prompt, gold, "rows line 1", columns)])


@pytest.mark.parametrize(
    ("prompt", "gold", "columns"),
    [
        ("Which expression equals 6?\nA. 2 + 4\nB. 2 + 3", "A", {}),
        ("Which is prime: 4, 6, 7 or 9?", "7", {"choices": [4, 6, 7, 9]}),
        ("Write the label, positive or negative: I loved it.", "positive", {}),
        ("Give 1 if it is spam, and otherwise 0: Win now!", "1", {}),
        ("Ann moved to Oslo in 1970. When did Ann move?", "1970", {}),
        ("The bakery makes loaves, and can make 300 a day. How many a day?", "300", {}),
        ("Which is larger, 9.9 or 9.11?", "9.9", {"pair": [9.9, 9.11]}),
        ("What is the largest of 3, 5 and 8?", "8", {"nums": [3, 5, 8]}),
        ("What is 0 + 7?", "7", {}),
        ("Solve the equation x * 1 = 23.", "23", {}),
    ],
)
def test_a_gold_may_appear_in_its_prompt_for_other_reasons(prompt, gold, columns):
    assert check([Problem(prompt, gold, columns=columns)]) == [[]]


def test_a_few_such_rows_do_not_refuse_a_dataset_or_its_held_out_part():
    sums = [Problem(f"What is {n} + 1?", str(n + 1)) for n in range(3)]
    assert check([COUNTDOWN, *sums], [COUNTDOWN]) == [[], []]
