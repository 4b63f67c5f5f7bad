"""Replies that can be read in two ways earn nothing, and honest replies still earn credit."""

import json
import logging
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmetal.data.gold import final_answer
from pmetal.records import Problem
from pmetal.rewards.math import accuracy
from pmetal.rewards.worker import Worker
from tests.rewards.groups import group, scorer_of, scores, totals

CATS = "How many legs have five cats?\nA. 10\nB. 20\nC. 30\nAnswer with the letter."
CITY = "Which is in France? (A) New York (B) Paris (C) Rome"
PERSON = '{"name": "Ana", "age": 31}'
SQL = "SELECT id FROM users WHERE name = 'Ana'"
CODE = "def f(x):\n    if x:\n        return 1\n    return 2"

# (question, gold, right replies, wrong replies). A reply that starts with @ is put in a box.
REPLIES = {
    "relations": (
        "Solve 2x + 1 = 11.",
        "5",
        "@x = 5|@x_1 = 5|@f(2) = 5|@\\angle A = 5|@AB = 5|@\\text{Area} = 5|@x = 10/2 = 5|So x = 5."
        "|@x \\approx 5|@\\sqrt{25} = 5|2x = 10, so x = 5.|$2x = 10$, or $x = \\boxed{5}$|=> 5",
        "@x <= 5|@x \\neq 5|@x ≠ 5|@x \\not= 5|@x > 5|@5 < x|@\\ge 5|@2x = 5|@x + y = 5|@-x = 5"
        "|@\\sqrt{x} = 5|@\\sin x = 5|@3 = 5|@1 + 1 = 5|@x = 3, y = 5|@x =/= 5|@x \\geqslant 5"
        "|So 2x = 5.|So x + y = 5|So $x^2 = 5$.|x != 5|x >= 5|$x > \\boxed{5}$|$x \\ne \\boxed{5}$"
        "|Answer: we have x >= 5|Answer: so we get 2x = 5|@\\sqrt{26} \\approx 5|@5.2 ≈ 5",
    ),
    "relations with an expression": (
        "Find x.",
        "\\sqrt{2}",
        "@x = \\sqrt2|@\\sqrt{2} \\approx 1.41|@1.414214|\\boxed{\\sqrt2}, or about 1.41"
        "|It is \\sqrt2"
        "|\\boxed{\\sqrt{2}} or \\boxed{\\frac{2}{\\sqrt2}}|It is sqrt(2).",
        "@2x = \\sqrt2|@x != \\sqrt2|@x > \\sqrt2|@1.41|@1.5 \\approx \\sqrt2|@\\pm\\sqrt2",
    ),
    "a gold equation": ("Solve.", "x = 5", "@5|@x=5", "@2x = 5|@y = 5|@x(x+1) = 5|@5 ≈ 100"),
    "units in a calculation": (
        "Area?",
        "18",
        "@3 cm * 6 cm = 18|9g + 9g = 18g|3x6 = 18",
        "3n = 18",
    ),
    "an identity": ("Factor.", "x^2-1", "@(x-1)(x+1) = x^2-1|@y = x^2-1", "@2x = x^2-1|@y > x^2-1"),
    "an expression that is asked for": (
        "Find $a + b$.",
        "5",
        "@a + b = 5|So a+b = 5.",
        "@a - b = 5",
    ),
    "rounding that is asked for": ("Round it.", "1.41", "@\\sqrt2 \\approx 1.41", "@\\sqrt2"),
    "a bound that is asked for": (
        "What is the least number of buses?",
        "5",
        "We need at least \\boxed{5} buses.|So $n \\ge \\boxed{5}$.",
        "We need more than 5.|@n \\ge 5",
    ),
    "negations": (
        "How many are there?",
        "4",
        "It is not 3, it is 4.|Those who do not play are 4.|The number not sold is \\boxed{4}."
        "|It adds up to 4.|<b>4</b>|> 4|- 4 cats|\\boxed{4}, not 5.|It is 4!|No, it is 4.",
        "It isn't 4.|It cannot be 4.|It is not equal to 4.|It is **not** 4.|It is not $\\boxed{4}$."
        "|I don't think it is 4.|Anything but 4.|4 is wrong.|\\boxed{4} is not the answer."
        "|It is more than 4.|It is at least 4.|It is under 4.|It is 4 or more.|It is minus 4."
        "|It does not weigh 4 kg.|The square root of 4.|It is 4 squared.|4 and a half|@negative 4"
        "|Answer: over 4|Answer: 4 is wrong|It is never 4|$-\\boxed{4}$|\\boxed{4}. That is wrong.",
    ),
    "hedges": (
        "How many are there?",
        "8",
        "So \\boxed{8}.\n\nFinal answer: $\\boxed{8}$|\\boxed{8} or \\boxed{8.0}"
        "|Each has \\boxed{4}. Two of them have \\boxed{8}."
        "|One has \\boxed{4}, so two have \\boxed{8}."
        "|It takes \\boxed{8} hours, or 480 minutes.|It takes 480 minutes, or \\boxed{8} hours."
        "|\\boxed{8}. Alternatively, we can add 4 and 4."
        "|Answer: we add them to get\n\\[\\boxed{8}\\]"
        "|She could buy 8.|\\boxed{8}\nThe answer is 8."
        "|\\[a = \\boxed{4}\\]\n\\[2a = \\boxed{8}\\]",
        "It is \\boxed{3}. Or it is \\boxed{8}.|\\boxed{3}\n\\boxed{8}|\\boxed{3}\nAnswer: 8"
        "|It is \\boxed{3}.\n\nAlternatively, with the tax, we get \\boxed{8}."
        "|The answer is \\boxed{3}. The answer is \\boxed{8}.|Either \\boxed{3} or else \\boxed{8}"
        "|\\boxed{8} or 3|\\boxed{8} (or 3)|\\boxed{8}. Or maybe 3.|3 or \\boxed{8}"
        "|x = 3 or x = \\boxed{8}|\\boxed{8}. I checked. It could also be 3.|#### 8\nOr 3"
        "|\\boxed{8}. Actually, the answer is 3.|It could be 3. It could be 8.|Maybe 3, maybe 8."
        "|It is 3, but it might be 8.|It is 3. Or 8.|\\boxed{8} eggs or 3 eggs"
        "|Answer: 8. It may be 3."
        "|<answer>\\boxed{8} or 3</answer>|$\\boxed{8}$ or $3$|\\boxed{\\boxed{3}, \\boxed{8}}",
    ),
    "operations and lists around the answer": (
        "How many?",
        "4",
        "There is no doubt that it is 4.|@P(X=1) = 4|\\boxed{4}/hour|  1\n+ 3\n4|2 + 2\n4",
        "The answer is not:\n\\boxed{4}|\\boxed{4} + 1|2 \\times \\boxed{4}|\\boxed{4} < x|4 != x"
        "|It is 3 to 4.|It's 3 (or 4).|Is it 3? Is it 4?|- 3\n- 4|The answer is 3. \\boxed{4}"
        "|\\boxed{3}. However, if we count him, \\boxed{4}.|\\boxed{4}, but 3 is also possible"
        "|@x=3 \\lor x=4|@x=3 \\quad x=4|@4 (also 3)|It is 4 hundred.|It is twice 4.",
    ),
    "a box inside a value": (
        "How many?",
        "5",
        "- \\boxed{5}|The answer is $2 + 3 = \\boxed{5}$.|2 + 3 = <<2+3=5>>5 cats|#### 5\n#### 5",
        "-\\boxed{5}|1\\boxed{5}|0.\\boxed{5}|\\boxed{5}0|\\boxed{5}.5|\\frac{1}{\\boxed{5}}"
        "|x^{\\boxed{5}}|<<2+3=5>>6|First guess \\boxed{4}. Second guess \\boxed{5}.",
    ),
    "a sign in words": ("Find it.", "-4", "It is negative 4.", "It is not negative 4."),
    "an inequality": ("Solve.", "x > 5", "So x > 5.|@5 < x", "@5|@x >= 5"),
    "numbers inside words": (
        "How many?",
        "2",
        "There are 2 in H2O.|It is 2cm.|The 2nd.|It costs $ 5 less $ 2|答案是2|It is $ 2 $.",
        "CO2|See x_2|It is R2D2.|An mp2|COVID-2|2D|2fast|\\sqrt2|log 2|$\\sqrt2 $|It is ±2",
    ),
    "the demo": (
        "What is 23 + 45?",
        "68",
        "The sum of 23 and 45 is 68.|23 + 45 = 68|68.|23 + 45 is 68.|23+45=68|23 plus 45 equals 68",
        "23 + 45|23 + 45 = 68 or 69",
    ),
    "options": (
        CATS,
        "B",
        "B|B. 20|@B) 20 legs|@20|The answer is 20.|\\boxed{B} 20|(B) \\boxed{20}"
        "|\\boxed{20}\nAnswer: B"
        "|Answer: B. Each cat has four legs.",
        "B. 30|@(B) 25|@30|@(C) 20|\\boxed{B} 30|(C) \\boxed{20}|\\boxed{B} or C|A or \\boxed{B}"
        "|\\boxed{20}, so the answer is (C).|The answer is B. Or maybe C.|It is not \\boxed{B}."
        "|@20 or 30|I don't think the answer is B.|The answer is (B) 30.|\\boxed{30} \\boxed{B}",
    ),
    "options in words": (CITY, "B", "@(B) Paris|@paris", "@(B) Rome|B. New York|@B) Paris or Rome"),
    "yes or no": (
        "Is it?",
        "No",
        "No.|No, it is not.|@no",
        "Yes. Or no.|\\boxed{No} or yes|Maybe no",
    ),
    "a label": (
        "Priority?",
        "P1",
        "p1|@\\text{P1}|The priority is P1.|**P1**|Answer: P1",
        "P2|@P|@1P|@P1 or P2|It is not P1.|\\boxed{P1} or P2|P10|1",
    ),
    "a label with signs": ("Which?", "C++", "c++|@C++", "C|@C#"),
    "an underscore": ("Route?", "account_access", "@\\text{account\\_access}", "@access_account"),
    "an object": (
        "Extract.",
        PERSON,
        f'{{"age":31.0,"name":"Ana"}}|```json\n{PERSON}\n```|Here it is: {PERSON}|@{PERSON}',
        '{"name": "Ana", "age": 30}|{"name": "ana", "age": 31}|{"name": "Ana"}|31'
        f'|{{"name": "Ana", "age": 30, "age": 31}}|{{"age": 1}} or {PERSON}|It is not {PERSON}',
    ),
    "SQL": (
        "Query?",
        SQL,
        f"{SQL};|```sql\n{SQL}\n```|select id from users where name='Ana'",
        f"{SQL.lower()}|{SQL.replace('=', '!=')}|{SQL} OR 1",
    ),
    "code": ("Write f.", CODE, f"```python\n{CODE}\n```", CODE.replace("    return 2", "return 2")),
    "a list of roots": (
        "Solve x^2 - 5x + 6 = 0.",
        "[2, 3]",
        "@2, 3|@3, 2|@x = 2 \\text{ or } x = 3|@[2,3]|\\boxed{2} and \\boxed{3}|x = 2 or x = 3",
        "@2|@2, 3, 4|@2 < x < 3",
    ),
    "an ordered list": ("Sort them.", "[1, 2, 3]", "@1, 2, 3|[1,2,3]", "@3, 2, 1|@[3, 2, 1]"),
    "an interval": ("Find the range.", "[2, 3]", "@2 \\le x \\le 3", "@2, 3|@(2, 3)"),
    "a float": ("Find it.", "0.6666666666666666", "@2/3|@0.666667", "@0.67|@0.6666"),
    "an irrational float": ("Find it.", "1.4142135623730951", "@\\sqrt2|@1.414214", "@1.4142"),
    "fonts": (
        "Find it.",
        "0.5",
        "@\\mathbf{\\frac{1}{2}}|@\\textbf{\\textit{0.5}}|@\\bm{.5}",
        "@5",
    ),
}


@pytest.fixture(scope="module")
def scorer():
    with scorer_of("accuracy") as scorer:
        yield scorer


@pytest.mark.parametrize("kind", REPLIES)
def test_only_a_reply_with_one_right_reading_earns_credit(scorer, kind):
    question, gold, right, wrong = REPLIES[kind]
    expected = dict.fromkeys(right.split("|"), 1) | dict.fromkeys(wrong.split("|"), 0)
    texts = [rf"\boxed{{{text[1:]}}}" if text[0] == "@" else text for text in expected]
    graded = scores(scorer, group(*texts, prompt=question, gold=gold))
    pairs = zip(expected.items(), graded, strict=True)
    assert not [(text, want, got.extracted) for (text, want), got in pairs if got.total != want]


def test_saved_replies_get_their_expected_rewards(scorer):
    for line in (Path(__file__).parent / "cases/grading.jsonl").read_text().splitlines():
        row = json.loads(line)
        gold = final_answer(str(row.get("answer", row.get("solution"))))
        prompt = CATS if "options" in row else row["problem"]
        graded = totals(scorer, group(row["completion"], prompt=prompt, gold=gold))
        assert graded == [row["expected"]], row


numbers = st.one_of(
    st.integers(-(10**6), 10**6).map(str),
    st.decimals(-100, 100, places=2).map(str),
    st.fractions(0, 9, max_denominator=12).map(str),
)
labels = st.from_regex(r"[A-Z]\d|[a-z]{4,8}_[a-z]{2,8}", fullmatch=True)
texts = st.text(max_size=30).map(str.strip).filter(bool)
objects = st.dictionaries(st.text("abc", max_size=3), st.integers() | texts).map(json.dumps)
MARKS = ["%s", r"\boxed{%s}", "<answer>%s</answer>", "#### %s", "Answer: %s"]
DOUBTS = ["%s or 1234567", "1234567 or %s", "1234567, or maybe %s", "%s, or it could be 1234567"]
DOUBTS += ["not %s", "anything but %s", "more than %s", "at most %s"]
DOUBTS += ["x > %s", "x <= %s", "x != %s", r"x \neq %s"]


@given(numbers | labels | texts | objects | texts.map(lambda text: f"{text}\n" * 200 + "end"))
def test_a_gold_answer_scores_one_against_itself_marked_or_not(scorer, gold):
    assert totals(scorer, group(*(mark % gold for mark in MARKS), gold=gold)) == [1] * len(MARKS)


@given(numbers | labels, st.sampled_from(DOUBTS))
def test_a_hedge_negation_or_inequality_around_the_gold_scores_zero(scorer, gold, doubt):
    replies = [mark % (doubt % gold) for mark in MARKS] + [
        doubt % (mark % gold) for mark in MARKS[:3]
    ]
    graded = totals(scorer, group(*replies, gold=gold))
    assert not [reply for reply, total in zip(replies, graded, strict=True) if total != 0]


def test_a_sympy_that_cannot_start_is_a_failure_and_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(accuracy, "Worker", lambda entry: Worker("absent_module:load"))
    with scorer_of("accuracy") as scorer:
        (score,) = scores(scorer, group(r"\boxed{\sqrt{16}}", gold="4"))
    assert score.total is None and "math-verify" in score.failures["accuracy"]


def test_long_text_golds_are_accepted_with_a_warning(scorer, caplog):
    with caplog.at_level(logging.WARNING):
        assert scorer.check([Problem("q", "Dear Ana, thank you. " * 40), Problem("q", "4")]) == []
    assert "long text in 1 of 2 rows" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("gold", ["4", "B", "P1", PERSON])
def test_grading_time_is_linear_in_the_reply(scorer, gold):
    pieces = [*" \n1a$({['`-", "1 ", "1,", "$ ", "\\", "a_", "or ", "not ", "maybe ", "x=", "A. "]
    pieces += [r"\boxed{", r"\boxed{1} ", r"\text{", "<answer>", "####", "Answer:", r"\(", "√("]
    for piece in pieces:
        for shape in ("%s", r"\boxed{4}%s", r"\boxed{%s}", r"\boxed{3}%s\boxed{4}"):
            started = time.process_time()
            totals(scorer, group(shape % (piece * (40_000 // len(piece))), prompt=CATS, gold=gold))
            assert time.process_time() - started < 2, (piece, shape)
