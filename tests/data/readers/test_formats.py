import csv
import gzip
import io
import itertools
import json
import unicodedata
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pmetal.config.sections import DataSettings
from pmetal.data.readers import formats
from pmetal.data.rows import MAX_NESTING, MAX_ROW_BYTES, MIB
from pmetal.data.sources import open_source
from pmetal.errors import InputError

PAIRS = [('Zoé said "5, then 5". Left?', "0"), ("Code?", "007"), ("Big?", "1" * 25)]
ROWS = [{"problem": problem, "solution": gold} for problem, gold in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
with_files = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def pairs(dataset):
    return [(problem.prompt, problem.gold) for problem in dataset.problems]


CSV = table(ROWS)
SAVED = {
    "plain.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "crlf-and-blanks.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "joined.jsonl": JSONL.replace("{", "\ufeff{"),
    "capitals.jsonl": JSONL.replace("problem", "Problem ").replace("solution", "SOLUTION"),
    "typed.jsonl": "```json\n// made by hand\n" + JSONL.replace("}", ",},") + "```\n",
    "copied.jsonl": unicodedata.normalize("NFD", JSONL).replace("said ", "said\xa0"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "spread.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": ARRAY,
    "lines.json": JSONL,
    "array.json": ARRAY,
    "one-line.json": json.dumps(ROWS),
    "typed.json": "# made by hand\n" + ARRAY.replace('"\n', '",\n').replace("}\n", "},\n"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by-column.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]}),
    "by-id.json": json.dumps(dict(enumerate(ROWS))),
    "plain.csv": CSV,
    "semicolons.csv": "sep=;\n" + table(ROWS, ";"),
    "title.csv": "Problem,\nExported on Monday, by hand\n,\n" + CSV + ",\n",
    "spaces.csv": CSV.replace('",0', '" , 0').replace(",solution", " , solution"),
    "spare-columns.csv": CSV.replace("\r\n", ",,\r\n"),
    "header-again.csv": CSV.replace("Big?", "problem,solution\nBig?"),
    "excel.txt": table(ROWS, "\t").encode("utf-16"),
    "packed.tsv.gz": gzip.compress(table(ROWS, "\t").encode()),
    "plain.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_problems(load, save, name):
    assert pairs(load(save(name, SAVED[name]))) == PAIRS


@pytest.mark.parametrize(
    ("written", "gold"),
    [
        ("0", "0"),
        ("72.0", "72"),
        ("1e-7", "0.0000001"),
        ("1e21", "1" + "0" * 21),
        ("12345678901234567890123", "12345678901234567890123"),
        ("0.12345678901234567890123", "0.12345678901234567890123"),
        ("false", "False"),
        ("NaN", None),
    ],
)
def test_a_number_keeps_its_digits(load, save, written, gold):
    assert pairs(load(save("a.jsonl", f'{{"problem": "?", "answer": {written}}}'))) == [("?", gold)]


def test_a_semicolon_table_has_decimal_commas_and_says_so(load, save, caplog):
    assert pairs(load(save("a.csv", "problem;answer\nHalf, of 7?;3,5"))) == [("Half, of 7?", "3.5")]
    assert "a.csv line 2: commas are read as decimal marks" in caplog.text


def test_one_column_keeps_its_commas(load, save):
    assert pairs(load(save("a.csv", 'prompt\nOne, two\n"Three"'))) == [
        ("One, two", None),
        ("Three", None),
    ]


GOOD = '{"problem": "a", "answer": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"problem": "b", "ans\n', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + "[1]", "line 2: a row must be an object"),
        ("a.jsonl", GOOD + GOOD.strip() + GOOD, "line 2: text follows the row"),
        ("a.jsonl", GOOD + '{"problem": "b", "answer": 1, "answer": 2}', "line 2: the key"),
        ("a.jsonl", GOOD + '{"Problem": "b", "PROBLEM": "c"}', "line 2: the columns"),
        ("a.jsonl", GOOD + r'{"problem": "\ud83d"}', "line 2: .* not valid Unicode"),
        ("a.jsonl", GOOD + '{"problem": " ", "answer": 1}', "line 2: the prompt, 'problem', is"),
        ("a.jsonl", GOOD + '{"a": ' + "[" * 10**5, "line 2: the row is nested"),
        ("a.json", f"[\n{GOOD},\nnull]", r"row 2 \(line 4\): a row must be an object"),
        ("a.csv", 'problem,answer\n"a\nb",1\nc, d,2', "line 4: the header has 2 columns"),
        ("a.csv", 'problem,answer\na,1\n"b,2\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "problem,answer\na,1\nTotal: 1 row", "line 3: the header has 2 columns"),
        ("a.csv", "problem,answer\na,1\nb,1.23457E+15", "line 3: a spreadsheet has rounded"),
        ("a.csv", "problem;answer\na;1\nb;1,234", "line 3: .* could be 1.234 or 1234"),
    ],
    ids=itertools.count(),
)
def test_a_bad_row_is_named_or_skipped_and_counted(load, save, name, content, message):
    path = save(name, content)
    with pytest.raises(InputError, match=f"^{name} {message}.*--skip-bad-rows"):
        load(path)
    dataset = load(path, skip_bad_rows=True)
    assert (len(dataset.problems), dataset.skipped) == (1, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.csv", "problem,answer\n", "has no rows"),
        ("a.json", f"[\n{GOOD},\n{{oops}}]", "line 4: not valid JSON"),
        ("a.json", f"[{GOOD}", "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "each its own file"),
        ("a.csv", "problem,answer,answer\na,1,2", "two columns 'answer'"),
        ("a.csv", "text,kind\na,question\nb,c", r"among \['text', 'kind'\]"),
        (
            "a.csv",
            "problem,answer\nСколько?,1".encode("cp1251"),
            "line 2 is not valid utf-8.*--encoding",
        ),
        ("a.xlsx", b"PK\x03\x04", "Excel workbook"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged gzip"),
        ("a.parquet", parquet(ROWS)[:-12], "damaged Parquet"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(load, save, name, content, message):
    with pytest.raises(InputError, match=message):
        load(save(name, content), skip_bad_rows=True)


@pytest.mark.parametrize("encoding", ["cp1252", "macintosh", "utf-16le", "utf-16be"])
def test_a_file_with_no_byte_order_mark_needs_its_encoding_named(load, save, encoding):
    path = save("a.csv", CSV.encode(encoding))
    with pytest.raises(InputError, match=r"a.csv line \d.*--encoding"):
        load(path, skip_bad_rows=True)
    assert pairs(load(path, encoding=encoding)) == PAIRS


def test_a_byte_order_mark_overrides_the_flag(load, save):
    assert pairs(load(save("a.csv", CSV.encode("utf-8-sig")), encoding="cp1250")) == PAIRS
    with pytest.raises(InputError, match="--encoding utf-9 is unknown"):
        load(save("a.csv", CSV), encoding="utf-9")


def test_a_central_european_table_is_read_in_the_encoding_that_is_named(load, save):
    path = save("a.csv", "problem,solution\rIle to dwa plus trzy?,pięć".encode("cp1250"))
    with pytest.raises(InputError, match=r"line 2 is not valid utf-8.*--encoding"):
        load(path)
    assert pairs(load(path, encoding="cp1250")) == [("Ile to dwa plus trzy?", "pięć")]


def test_a_float32_answer_keeps_its_short_spelling(load, save, tmp_path):
    columns = {"problem": ["?"], "answer": pyarrow.array([0.1], "float32")}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert pairs(load(tmp_path / "a.parquet")) == [("?", "0.1")]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"problem": "%s"}\n', ""),
        ("a.json", "[", '{"problem": "%s"},\n', "]"),
        ("a.csv", "", "problem,%s\n", ""),
    ],
)
def test_a_byte_that_does_not_decode_is_named_by_its_line_however_far_in(
    load, save, pack, name, start, row, end
):
    good = (row % ("é" * 2000)).encode()
    rows = start.encode() + good * 700 + row.encode() % b"\xff" + good + end.encode()
    with pytest.raises(InputError, match=r"line 701 is not valid utf-8.*--encoding"):
        load(save(name, pack(rows)), split="train[-1:]", skip_bad_rows=True)


def test_nesting_is_allowed_up_to_the_limit(load, save):
    def nested(depth):
        return save("a.jsonl", '{"problem": "a", "b": ' + "[" * depth + "]" * depth + "}")

    assert len(load(nested(MAX_NESTING - 1)).problems) == 1
    with pytest.raises(InputError, match="nested more than 32 deep"):
        load(nested(MAX_NESTING))


def test_a_row_past_the_size_limit_is_refused(load, save):
    with pytest.raises(InputError, match="line 2: the row is over the limit of 32 MiB"):
        load(save("a.jsonl", GOOD + "a" * (MAX_ROW_BYTES + 1)))


def test_a_gzip_file_that_unpacks_too_far_is_refused(load, save):
    with pytest.raises(InputError, match="unpacks to more than 64 MiB"):
        load(save("a.jsonl.gz", gzip.compress(b"\n" * MIB) * 100))


def test_parquet_counts_a_repeated_value_each_time_that_it_unpacks(load, save, monkeypatch):
    monkeypatch.setattr(formats, "MAX_UNPACKED_BYTES", MIB)
    with pytest.raises(InputError, match="unpacks to more than the limit of 1 MiB"):
        load(save("a.parquet", parquet([{"problem": "a" * 10_000}] * 200)))


cells = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from('\n\t",;')
)
WRITERS = {
    "jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "csv": table,
    "tsv": lambda rows: table(rows, "\t"),
}


@with_files
@given(
    texts=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    suffix=st.sampled_from(list(WRITERS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    packed=st.booleans(),
)
def test_any_text_survives_any_format(save, texts, suffix, encoding, packed):
    rows = [{"problem": f"<{a}>", "answer": f"<{b}>"} for a, b in texts]
    content = WRITERS[suffix](rows).encode(encoding)
    path = save(f"a.{suffix}" + ".gz" * packed, gzip.compress(content) if packed else content)
    assert [row for _, row, _ in open_source(DataSettings(dataset=str(path)), None).entries] == rows


@settings(with_files, max_examples=300)
@given(
    name=st.sampled_from([name for name in SAVED if name != "plain.parquet"]),
    at=st.integers(0, 200),
    cut=st.integers(0, 200),
    noise=st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"[", b"{", b"\\"]),
)
def test_a_damaged_file_gives_prompts_or_a_message(load, save, name, at, cut, noise):
    content = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    with suppress(InputError):
        dataset = load(save(name, content[:at] + noise + content[at + cut :]), skip_bad_rows=True)
        assert all(problem.prompt.encode() for problem in dataset.problems)
