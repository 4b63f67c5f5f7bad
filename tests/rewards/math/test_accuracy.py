import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmetal.errors import InputError
from pmetal.records import Problem
from pmetal.rewards.math.comparison import compare
from pmetal.rewards.math.extraction import final_answers
from tests.rewards.groups import group, scorer_of, scores, totals

WORKED = "Then we add 2 + 3 = 5 to the total. "
MARKS = ["<answer>%s</answer>", r"So $\boxed{%s}$.", "#### %s", "Answer: %s", "A: %s"]

# gold, right answers, wrong answers
ANSWERS = [
    ("18", ["18.00", "$18", r"\$18", "18 eggs", "x = 18", "9 * 2 = 18", "eighteen", "18m"], []),
    ("18", ["**18**", r"18\text{ cm}^2", "She makes $18 a day.", r"\frac{36}{2}"], ["180", "-18"]),
    ("18", [r"\sqrt{324}"], ["18x", "18!", "18 million", "not 18", "more than 18", "9 + 9", "1/0"]),
    ("18", ["18, 18"], ["17 or 18", "17, 18", "18 or 17", "x=17 or x=18", r"\pm 18", "17 18"]),
    ("18", [], ["It is 17 or 18", "17-18", "(17, 18)", r"\{17, 18\}", "between 17 and 18"]),
    ("10,080", ["10080", r"10,\!080", "10{,}080", "1.008e4", r"1.008 \times 10^4"], ["10.080"]),
    ("1500000", ["1.5 million", "1,500,000"], ["1.5"]),
    (r"\frac{3}{2}", ["3/2", "1.5", r"\dfrac32", "1 1/2", r"1\frac{1}{2}"], ["11/2", "2/3"]),
    (r"\frac{1}{3}", ["0.333333", "2/6"], ["0.33", "0.3"]),
    ("0.0000672", [".0000672"], ["0.0000671", "0", r"\frac{671}{10^7}"]),
    (r"25\%", ["25%", "25", "0.25", "25 percent", "1/4"], ["2.5%", "0.25%", "2500"]),
    ("-5", ["−5", "-$5", "- 5"], ["5"]),
    ("5 cm", ["5", "5 centimetres", "5cm"], ["5 kg", "50 cm"]),
    (r"90^\circ", ["90", "90°", "90 degrees"], ["90 radians"]),
    ("$8$", ["8"], ["9"]),
    ("52_8", ["52_{8}"], ["52", "52_9"]),
    ("(3,4]", [r"\left(3, 4\right]", r"3 < x \le 4"], ["(3,4)", "[3,4]", "4"]),
    ("(6,31,-1)", ["(6, 31, -1)", "6, 31, -1"], ["(31,6,-1)", "(6,31)"]),
    ("1,-2", ["-2, 1", "1 and -2", "x = 1 or x = -2"], ["1", "(-2,1)", "1, -2, 3"]),
    (r"3\sqrt{13}", [r"\sqrt{117}", "3√13", "3*sqrt(13)"], ["10.8", r"3\sqrt{14}"]),
    (r"\frac{\pi}{2}", ["pi/2", "π/2", r"0.5\pi"], [r"\pi"]),
    ("x^2+2x+1", ["(x+1)^2", "1 + 2x + x^2"], ["x^2+1", "1"]),
    ("6-5i", ["-5i + 6"], ["6+5i", "6"]),
    ("2k+2", ["2(k+1)"], ["2"]),
    ("0", ["x = 0", "3 - 3 = 0"], ["5x - 7y + 4 = 0"]),
    ("2t", ["t + t"], ["2", "2s"]),
    (r"2\sqrt{2}", [r"\sqrt{8}\text{ m}", r"2\sqrt2 \text{ square units}"], [r"2\sqrt{2} x"]),
    ("3:30", ["03:30", "3:30 PM"], ["1:10"]),
    ("2024-01-05", [], ["2024-05-01", "2018"]),
    ("Yes", ["yes", "True", r"\text{Yes}", "Yes, it is."], ["No", "yes or no", "Yes/No", "1"]),
    ("False", ["no", "false."], ["true", "not false"]),
    ("B", ["(B)", "b", "B) 12", r"\textbf{(B)}", "Option B"], ["A", "A or B", "B, C", "B) or C)"]),
    (r"\text{Evelyn}", ["Evelyn", "evelyn."], ["Evelyn or Carla", "Evely", "nylevE"]),
    ("New York", ["new york"], ["York"]),
    ("Apollo 11", ["apollo 11"], ["Apollo 12"]),
]

# gold, completion, score
COMPLETIONS = [
    ("4", r"\boxed{3}. Wait, that is wrong: \boxed{4}", 1),
    ("3", r"\boxed{3}. Wait, that is wrong: \boxed{4}", 0),
    ("4", r"$\boxed{3}$ or $\boxed{4}$", 0),
    ("4", "Answer: 3\nAnswer: 4", 1),
    ("4", "Answer: 3\nor\nAnswer: 4", 0),
    ("4", "<answer>3</answer><answer>4</answer>", 0),
    ("4", "\\boxed{4}\nAnswer: 4", 1),
    ("1,-2", r"$\boxed{1}$ and $\boxed{-2}$", 1),
    ("4", r"<answer>It is \boxed{4}, from 8 / 2</answer>", 1),
    ("4", "**Final Answer:** 4\nI checked it 2 times.", 1),
    ("4", "#### Final Answer\n\\[\n4\n\\]", 1),
    ("4", "#### Step 1: add\nWe get 4.", 1),
    ("4", "#### 4\nThat took 2 steps.", 1),
    ("4", r"<think>\boxed{4}</think>It is 5.", 0),
    ("4", r"<thinking>\boxed{5}</thinking>It is 4.", 1),
    ("4", r"<think>So \boxed{4}", 0),
    ("4", r"<think>a</think>\boxed{4}<think>or", 0),
    ("19", "12 + 7 = 19", 1),
    ("19", "12+7=19.", 1),
    ("7", "12 + 7", 0),
    ("5", "12-5", 0),
    ("-5", "It falls to -5 degrees.", 1),
    ("1200", "She pays $5 for one and $1,200 in all.", 1),
    ("18", "That makes 18 (in total).", 1),
    ("18", "Not many (just 18 eggs).", 1),
    ("0.75", "So the chance is 3/4.", 1),
    ("0.75", r"So the chance is $\frac{3}{4}$.", 1),
    ("0.75", r"So the chance is \frac{3}{4}.", 1),
    ("x^2+1", "We are left with $1 + x^2$.", 1),
    ("(3,4]", "The range is (3, 4].", 1),
    ("5", "It could be 3, 4 or 5.", 0),
    ("5", "1 2 3 4 5", 0),
    ("18", "By day 3, 18 are left.", 1),
    ("18", "Answer: 18. She sells 9 at 2 each.", 1),
    ("18", "Answer: 18. Or maybe 17.", 0),
    ("18", "Answer: 18 (9 * 2)", 1),
    ("18", "Answer: 18 (or 17)", 0),
    ("B", r"\boxed{B}, \boxed{(B)} or \boxed{C}", 0),
    ("4", "", 0),
    ("Yes", "Yes, because 3 < 4.", 1),
    ("C", "Of the 4 choices, the answer is (C). That is all.", 1),
    ("east", "The answer is east.", 1),
    ("east", "It turns 3 times. So the direction is east.", 1),
    ("east", "It is west, or it is east.", 0),
    ("Yes", "Yes. " + "It has no other factor. " * 30, 1),
    ("Yes", "Yes, at first sight. But 7 divides it, so no.", 0),
    ("B", "B. Paris", 1),
]


@pytest.fixture(scope="module")
def scorer():
    with scorer_of("accuracy") as scorer:
        yield scorer


@pytest.mark.parametrize(("gold", "right", "wrong"), ANSWERS)
def test_equal_answers_are_right_under_every_mark(scorer, gold, right, wrong):
    expected = dict.fromkeys([gold, *right], 1) | dict.fromkeys(wrong, 0)
    for mark in MARKS:
        graded = totals(scorer, group(*(mark % answer for answer in expected), gold=gold))
        assert dict(zip(expected, graded, strict=True)) == expected


@pytest.mark.parametrize(("gold", "text", "expected"), COMPLETIONS)
def test_the_final_answer_is_the_one_graded(scorer, gold, text, expected):
    (score,) = scores(scorer, group(text, gold=gold))
    assert score.total == expected, score.extracted


def test_a_truncated_completion_needs_a_finished_mark(scorer):
    texts = ["so far 4", "Answer: 4", r"\boxed{4", r"\boxed{4} and then", "Answer: 4\nAlso"]
    assert totals(scorer, group(*texts, gold="4", truncated=True)) == [0, 0, 0, 1, 1]


def test_a_block_that_the_template_opened_has_to_be_closed(scorer):
    opened = group(r"\boxed{4}", "hm</think>4", gold="4", opens_thinking=True)
    assert totals(scorer, opened) == [0, 1]


@pytest.mark.parametrize(
    ("question", "gold", "echo", "honest"),
    [
        ("What is 12 × 31?", "372", r"\boxed{12 \times 31}", "12 × 31 = 372"),
        ("Which is larger, 3 vs 5?", "5", "Which is larger, 3 vs 5?", "5 is larger."),
        ("Ann has 0. Bo has 5. Sum them.", "5", "Ann has 0. Bo has 5.", "The sum is 5."),
        (r"Simplify $\frac{6}{8}$.", "3/4", r"\boxed{\frac68}", r"\boxed{0.75}"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x + 1)^2}", r"\boxed{1+2x+x^2}"),
        (r"Find $\sqrt{16}$.", "4", r"\boxed{\sqrt{16}}", r"\boxed{4}"),
        (r"Add 1 and 1, as in \boxed{2}.", "2", r"Add 1 and 1, as in \boxed{2}.", r"\boxed{2}"),
    ],
)
def test_repeating_the_question_earns_nothing(scorer, question, gold, echo, honest):
    for prompt in (question, [{"role": "user", "content": [{"type": "text", "text": question}]}]):
        assert totals(scorer, group(echo, honest, prompt=prompt, gold=gold)) == [0, 1]


def test_a_row_with_no_gold_has_no_accuracy(scorer):
    (score,) = scores(scorer, group("4"))
    assert (score.total, score.terms, score.failures) == (None, {"accuracy": None}, {})


def test_an_answer_that_hangs_sympy_is_wrong_and_the_rest_are_graded():
    with scorer_of("accuracy", reward_timeout=0.5) as scorer:
        hung, right = scores(scorer, group(r"\boxed{9^{9^{9^{9}}}}", "4", gold="4"))
    assert (hung.total, right.total) == (0, 1)
    assert not hung.failures


def test_a_gold_answer_that_cannot_be_right_is_named_or_skipped(scorer):
    golds = ["4", r"\frac{1}{2", None, "$ $", r"\left\{1\right.", WORKED * 20]
    golds += ["words " * 100, "] } )", "$", json.dumps([WORKED] * 20), "x = 1 + 2\n" * 80]
    problems = [Problem("q", gold, f"f line {n}") for n, gold in enumerate(golds, 1)]
    with pytest.raises(InputError, match=r"f line 2.*--skip-bad-rows"):
        scorer.check(problems)
    assert scorer.check(problems, skip_bad_rows=True) == [1, 3, 5]


def test_the_vote_joins_equal_answers(scorer):
    assert scorer.vote(["3", "3", None, "1/2", None, None, "0.5", r"\frac{\sqrt{4}}{4}"]) == 3
    assert scorer.vote(["7", "8"]) == 0
    assert scorer.vote([None, None]) is None


prose = st.text("abc XYZ.,\n0123456789", max_size=40)


@given(prose, st.integers(-(10**12), 10**12), st.sampled_from(MARKS), st.sampled_from(["", ","]))
def test_a_marked_number_is_found_after_any_working(working, number, mark, separator):
    written = format(number, separator)
    assert final_answers(f"{working} so\n{mark % written}") == [written]
    assert final_answers(f"{working}. The total is {written}.") == [written]
    assert compare(str(number), written) is True
    assert compare(str(number + 1), written) is False


@given(st.fractions(-50, 50, max_denominator=40), st.fractions(-50, 50, max_denominator=40))
def test_fractions_are_equal_only_when_their_values_are(first, second):
    for other in (second, Fraction(first)):
        latex = rf"\frac{{{2 * other.numerator}}}{{{2 * other.denominator}}}"
        assert compare(str(first), latex) is (first == other)


pieces = [*"{}$\\()[]/^_%=,.-e 019x\n٣", r"\boxed{", r"\frac", "####", "A:", "<answer>", " or "]
noise = st.lists(st.sampled_from(pieces), max_size=20).map("".join)


@given(noise, noise)
def test_any_text_is_read_without_an_error(gold, text):
    for answer in (*final_answers(text), *final_answers(text, verbal=True), text):
        assert isinstance(compare(gold, answer), bool | tuple)


def _rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("is_marked", "least"), [(True, 1), (False, 0.988)])
def test_agrees_with_gsm8k_labels(scorer, public_data, is_marked, least):
    agreements = []
    for row in _rows(public_data / "gsm8k/model_solutions.jsonl"):
        tries = [value for value in row.values() if isinstance(value, dict)]
        texts, gold = [t["solution"] for t in tries], row["ground_truth"].rpartition("A:")[2]
        texts = texts if is_marked else [text.rpartition("\nA:")[0] or text for text in texts]
        graded = totals(scorer, group(*texts, prompt=row["question"], gold=gold))
        agreements += [g == t["is_correct"] for g, t in zip(graded, tries, strict=True)]
    assert len(agreements) == 1600
    assert sum(agreements) / len(agreements) >= least


def test_math500_answers_match_themselves_and_their_solutions(scorer, public_data):
    for row in _rows(public_data / "math500/test.jsonl"):
        gold = row["answer"]
        tries = group(rf"\boxed{{{gold}}}", row["solution"], prompt=row["problem"], gold=gold)
        assert totals(scorer, tries) == [1, 1], gold


@pytest.mark.slow
def test_math500_answers_match_another_rows_only_when_equal(scorer, public_data):
    golds = sorted({row["answer"] for row in _rows(public_data / "math500/test.jsonl")})
    boxes = [rf"\boxed{{{gold}}}" for gold in golds]
    matched = set()
    for gold in golds:
        graded = totals(scorer, group(*boxes, gold=gold))
        matched |= {(gold, other) for other, g in zip(golds, graded, strict=True) if g != 0}
    same = {("x=5", "5"), *((rf"{n}^\circ", str(n)) for n in (30, 90, 120, 145))}
    same = {pair for pair in same if set(pair) <= set(golds)}
    assert matched == same | {pair[::-1] for pair in same} | {(gold, gold) for gold in golds}
