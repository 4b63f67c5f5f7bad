import contextlib
import sqlite3

import pytest

from pmetal.errors import InputError
from tests.cli.commands import write_rows
from tests.rewards.tasks.rows import assert_rewards, dry_run, rewards, scored

SCHEMA = """PRAGMA foreign_keys=OFF; CREATE TABLE t (name TEXT, age INT, height REAL);
INSERT INTO t VALUES ('Cy', 30, 0.1), ('Al', 20, 0.2), ('Bo', 30, 0.3), ('Di', 10, NULL);"""
ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"


def row(gold, **fields):
    return {"question": "?", "query": gold} | (fields or {"schema": SCHEMA})


def build(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode=WAL;" + SCHEMA)
    return path


def test_rows_count_with_their_repeats_and_in_any_order():
    gold = "SELECT age FROM (SELECT * FROM t ORDER BY name) WHERE name != 'order by' -- order by"
    right = ["select age from t order by 1 desc;", "Sure:\n```sql\nSELECT age * 1.0 FROM t\n```"]
    right += [
        "SELECT value FROM t, json_each('[' || age || ']')",
        "<think>x</think>SELECT age FROM t",
    ]
    wrong = ["SELECT DISTINCT age FROM t", "SELECT * FROM t", "SELECT age FROM t WHERE 0", "", "--"]
    wrong += ["SELECT age FROM t UNION ALL SELECT 1", "SELECT age || '' FROM t", "SELECT 'a\0'"]
    wrong += [
        "SELECT 1; SELECT age FROM t",
        "<think>SELECT age FROM t",
        "VALUES (30),(20),(30),(10)",
    ]
    wrong += [ENDLESS.format("30"), ENDLESS.format("max(n)"), "SELECT zeroblob(1e9) FROM t"]
    wanted = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert_rewards("sql", row(gold), wanted, execution_timeout=0.3, reward_concurrency=1)


def test_order_counts_where_the_gold_has_one_except_among_ties():
    by = "SELECT name FROM t ORDER BY "
    cases = {
        by + "age DESC;": {"age DESC, name": 1, "age DESC, name DESC": 1, "age": 0, "name": 0},
        by + "age DESC LIMIT 1": {"height LIMIT 1, 1": 1, "height DESC LIMIT 1": 1, "1 LIMIT 1": 0},
        by + "age DESC LIMIT 1 -- one": {"age DESC LIMIT 2": 0},
        by + "age LIMIT 2 OFFSET 1": {"name LIMIT 2": 1, "age, name DESC LIMIT 1, 2": 1},
        by + "age LIMIT 1, 2": {"age DESC LIMIT 2": 0, "age, 1 LIMIT 1, 2": 1},
        by + "age LIMIT 1 + 1": {"age LIMIT 2": 1, "age LIMIT 1": 0},
    }
    pairs = [(gold, by + end, value) for gold, ends in cases.items() for end, value in ends.items()]
    pairs += [("SELECT sum(height) FROM t", "SELECT max(height) * 2 FROM t", 1)]
    pairs += [('SELECT age FROM t WHERE name = "Al"', "SELECT age FROM t WHERE name = 'Al'", 1)]
    pairs += [("SELECT count(*) FROM t", "SELECT count(1) FROM T", 1)]
    pairs += [("SELECT count(*) FROM t", "WITH t(a) AS (SELECT 4) SELECT a FROM t", 0)]
    rows = [row(gold) | {"completion": reply} for gold, reply, _ in pairs]
    assert [s.total for s in scored("sql", rows, reward_concurrency=1)] == [p[2] for p in pairs]


def test_nothing_is_written_or_attached_by_a_reply_a_gold_or_a_schema(tmp_path):
    database, other = build(tmp_path / "a.sqlite"), build(tmp_path / "other.sqlite")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    reaching = [f"ATTACH '{other}' AS o", f"VACUUM INTO '{tmp_path / 'copy'}'"]
    reaching += [f"SELECT load_extension('{other}')", "CREATE VIRTUAL TABLE v USING fts5(a)"]
    changing = ["DELETE FROM t RETURNING name", "UPDATE t SET age = 1 RETURNING name"]
    changing += ["PRAGMA query_only = OFF", "SELECT file FROM pragma_database_list"]
    gold = "SELECT name FROM t"
    for source in ({"database": str(database)}, {"schema": SCHEMA}):
        rows = [row(bad, **source) | {"completion": gold} for bad in reaching + changing]
        rows += [row(gold, schema=SCHEMA + bad) | {"completion": gold} for bad in reaching]
        rows += [row(gold, **source) | {"completion": x} for x in (*reaching, *changing, gold)]
        scores = scored("sql", rows, skip_bad_rows=True, reward_concurrency=1)
        assert [score.total for score in scores] == [0] * 8 + [1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["../own.sqlite", "link.sqlite", "{root}/own.sqlite", None])
def test_a_dataset_reads_no_database_outside_its_folder(tmp_path, name):
    own, folder = build(tmp_path / "own.sqlite"), tmp_path / "set"
    (folder / "database" / "own").mkdir(parents=True)
    for link in ("link.sqlite", "database/own/own.sqlite"):
        (folder / link).symlink_to(own)
    source = {"database": name.format(root=tmp_path)} if name else {"db_id": "own"}
    rows = write_rows(
        folder / "a.jsonl", [row("SELECT name FROM t", **source) | {"completion": ""}]
    )
    with pytest.raises(InputError, match="no file outside it is read"):
        scored("sql", rows)
    if not name:
        with pytest.raises(InputError, match="outside --database-dir"):
            scored("sql", rows, database_dir=str(folder))
        with pytest.raises(InputError, match="is a path"):
            rewards("sql", row("SELECT 1", db_id="../own"), [""], database_dir=str(folder))


def test_spider_loads_as_published_and_trivial_golds_are_counted(tmp_path, caplog):
    build(tmp_path / "database" / "club" / "club.sqlite")
    golds = ["SELECT name FROM t", "SELECT name FROM t WHERE 0", "SELECT count(*) FROM t WHERE 0"]
    golds += ["SELECT max(age) FROM t WHERE 0"]
    rows = [row(gold, db_id="club", query_toks=gold.split(), sql={"from": {}}) for gold in golds]
    result = dry_run(write_rows(tmp_path / "train_spider.json", rows), "--reward", "sql")
    assert (result["problems"], result["skipped_rows"]) == (1, 3)
    assert "Skipping 3 of 4 rows, since the gold query returns nothing" in caplog.text
    assert "CREATE TABLE t (name TEXT" in result["prompt"] and "Cy" not in result["prompt"]


def test_birds_evidence_is_in_the_prompt(tmp_path):
    build(tmp_path / "elsewhere" / "club" / "club.sqlite")
    bird = {"db_id": "club", "question": "Who?", "evidence": "old is 30", "SQL": "SELECT * FROM t"}
    path = write_rows(tmp_path / "dev.json", [bird])
    result = dry_run(path, "--reward", "sql", "--database-dir", tmp_path / "elsewhere")
    assert "Who?\nHint: old is 30" in result["prompt"] and "SELECT" not in result["prompt"]


@pytest.mark.parametrize("gold", ["SELECT nope FROM t", "SELECT random() FROM t"])
def test_a_gold_that_does_not_score_1_is_refused(gold):
    with pytest.raises(InputError, match="row 1: the gold query does not score 1"):
        rewards("sql", row(gold), [gold])
