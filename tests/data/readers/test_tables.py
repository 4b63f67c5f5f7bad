import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmetal.errors import InputError
from tests.data.readers.test_formats import pairs, parquet, table, with_files


def golds(load, save, delimiter, answers):
    rows = [{"problem": "How much?", "answer": answer} for answer in answers]
    return [problem.gold for problem in load(save("a.csv", table(rows, delimiter))).problems]


@pytest.mark.parametrize(
    ("delimiter", "written", "read"),
    [
        (";", ["12,5%", "2,50 €", "1 250,5", "1\u202f250"], ["12.5%", "2.50 €", "1250.5", "1250"]),
        (";", ["25.000", "2,5", "1,234", "1.250.000"], ["25000", "2.5", "1.234", "1250000"]),
        (";", ["3.142", "0.5", "1'250.5"], ["3.142", "0.5", "1250.5"]),
        ("\t", ["2,5", "0,05"], ["2.5", "0.05"]),
        (",", ["2,5", "12,5 kg"], ["2.5", "12.5 kg"]),
        (",", ["2,5", "0.5"], ["2,5", "0.5"]),
        (",", ["1,250", "3.142", "1 250", "10.100.100.100"], None),
        (",", ["1,250", "1.250.000", "4"], None),
        (",", ["N/A", "billing", "2 January"], None),
        (",", ["(1)", "(2)"], None),
        (",", ["(3,400)", "4"], None),
        (",", ['="007"'], ["007"]),
    ],
)
def test_numbers_are_read_in_the_tables_own_format(load, save, delimiter, written, read):
    assert golds(load, save, delimiter, written) == (read or written)


@pytest.mark.parametrize(
    ("delimiter", "written", "message"),
    [
        (",", ["2,5"], "could be 2.5 or the list 2, 5"),
        ("\t", ["2,5"], "could be 2.5 or the list 2, 5"),
        (";", ["25.000"], "could be 25.000 or 25000"),
        (",", ["1,250", "12,5%"], "could be 1.250 or 1250"),
        (",", ["########"], "too wide for its column"),
        (",", ["2-Jan"], "into the date 2-Jan"),
        (";", ["02. Jan"], "into the date"),
        (",", ["#SPILL!"], "a spreadsheet's error"),
        (",", ["(1,250.50)", "4"], "could be -1,250.50 or 1,250.50"),
        (",", ["3-", "4"], "could be -3 or 3"),
        (",", ["N/A", "4"], "marks a missing value"),
    ],
)
def test_a_doubtful_answer_is_refused_with_the_cause(load, save, delimiter, written, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        golds(load, save, delimiter, written)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Total,,1207.75", "a spreadsheet's total"),
        (",Total:,12", "a spreadsheet's total"),
        ("If x=2, what is x+3?,5", "'If x=2, what is x.3.' is read as two cells"),
        ("If x=2,what is x+3?,5,", "the row has 4"),
        ("Big?,1,250", "'1,250' is read as two cells"),
        ("He has 1,250 apples,5", "is read as two cells"),
        ("Where?,Paris, France", "is read as two cells"),
        ("#NAME?,4,", "the prompt is a spreadsheet's error"),
        ('"Ann has 2 apples,2,', "not closed"),
    ],
)
def test_a_damaged_line_is_named_and_costs_only_itself(load, save, line, message):
    path = save("a.csv", f"problem,answer,notes\nOne?,1,easy\n{line}\nTwo?,2,\nThree?,3\n")
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        load(path)
    dataset = load(path, skip_bad_rows=True)
    assert (pairs(dataset), dataset.skipped) == ([("One?", "1"), ("Two?", "2"), ("Three?", "3")], 1)


@pytest.mark.parametrize(
    "content",
    [
        "problem,answer,id\nOne?,1,250\nSum,Summe,251",
        "problem, answer, notes\nOne?, 1, a\nSum, Summe, b",
        "problem,answer\nOne?, 1\nSum, Summe",
        "| problem | answer |\n|---|---|\n| One? | 1 |\n| Sum | Summe |",
        "problem,answer\nOne?,1\nProblem,Answer\nSum,Summe",
    ],
)
def test_sound_rows_are_not_mistaken_for_damaged_ones(load, save, content):
    assert pairs(load(save("a.csv", content))) == [("One?", "1"), ("Sum", "Summe")]


@pytest.mark.parametrize(
    "prompt",
    [
        "If x=2, find y.\nShow your work",
        "He has 1,000\nHow many?",
        "def f(a,b):\n\treturn g(a,b)\nWhat is f?",
        "Let x,y be reals.\nFind x",
        "Sum the column:\na,b\n1,2\n3,4",
    ],
)
def test_a_cell_of_several_lines_is_not_mistaken_for_rows(load, save, prompt):
    assert pairs(load(save("a.csv", table([{"problem": prompt, "answer": 5}])))) == [(prompt, "5")]


def test_the_last_line_of_a_damaged_cell_is_not_a_problem(load, save):
    content = 'problem,answer\n"Read this\nand say "hi" to me",5\n"Two\nlines",2'
    dataset = load(save("a.csv", content), skip_bad_rows=True)
    assert (pairs(dataset), dataset.skipped) == ([("Two\nlines", "2")], 2)


def test_a_row_above_the_header_and_a_second_table_are_refused(load, save):
    with pytest.raises(InputError, match="line 1: the row is above the header"):
        load(save("a.csv", "One?,1\nproblem,answer\nTwo?,2"))
    with pytest.raises(InputError, match="line 3 is a second header"):
        load(save("a.csv", "problem,answer\nOne?,1\nanswer,problem\n2,Two?"))


# Each kind of line, with the prompt that it gives, or None if it must be skipped.
CSV_LINES = [
    ("Q{n}?,{n}", "Q{n}?"),
    ('"Q{n}, or ""so""?",{n}', 'Q{n}, or "so"?'),
    ('A board of {n}",{n}', 'A board of {n}"'),
    ('"Ann has {n} apples,{n}', None),
    ('Q{n}?,"{n}', None),
    ("If {n}, then what?,{n}", None),
    ("Q{n}?,########", None),
    ("Total,{n}", None),
    ("Page {n}", None),
]
JSON_LINES = [
    ('{{"problem": "Q{n}", "answer": {n}}}', "Q{n}"),
    ('{{"problem": "Q{n}", "answer": {n},}},', "Q{n}"),
    ('{{"problem": "Q{n}, "answer": {n}}}', None),
    ('{{"problem": "Q{n}", "ans', None),
    ('{{"problem": "", "answer": {n}}}', None),
    ("[{n}]", None),
]


@pytest.mark.parametrize(
    ("name", "header", "kinds"),
    [("a.csv", "problem,answer\n", CSV_LINES), ("a.jsonl", "", JSON_LINES)],
    ids=["csv", "jsonl"],
)
@with_files
@given(data=st.data())
def test_every_line_is_a_problem_a_header_or_skipped(load, save, name, header, kinds, data):
    drawn = [kinds[0], *data.draw(st.lists(st.sampled_from([*kinds, (header, "")]), max_size=12))]
    text = "".join(line.format(n=n).rstrip("\n") + "\n" for n, (line, _) in enumerate(drawn))
    dataset = load(save(name, header + text), skip_bad_rows=True)
    expected = [(prompt.format(n=n), str(n)) for n, (_, prompt) in enumerate(drawn) if prompt]
    assert pairs(dataset) == expected
    assert dataset.skipped == sum(prompt is None for _, prompt in drawn)


words = st.sampled_from(
    ["Zoé", "5", " ", ", ", "; ", "\n", '"', "\t", r"\frac", "\theta", "$", "?"]
)
prompts = st.lists(words, max_size=8).map(lambda drawn: "Q" + "".join(drawn))
answers = st.sampled_from(["0", "007", "-2.5", "1,250", "1/2", "\frac12", "", "yes", "a, b", "5%"])


@with_files
@given(st.lists(st.fixed_dictionaries({"problem": prompts, "answer": answers}), min_size=1))
def test_the_same_rows_give_the_same_problems_in_every_format(load, save, rows):
    rows = [dict(sorted(row.items(), reverse=True)) for row in rows]
    expected = pairs(load(save("a.jsonl", "\n".join(map(json.dumps, rows)))))
    assert len(expected) == len(rows)
    assert pairs(load(save("a.csv", table(rows)))) == expected
    assert pairs(load(save("a.tsv", table(rows, "\t")))) == expected
    assert pairs(load(save("a.parquet", parquet(rows)))) == expected
