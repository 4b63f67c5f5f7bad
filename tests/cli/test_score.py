import json

import pytest
from click.testing import CliRunner

from pmetal.cli.main import main


@pytest.fixture
def score(tmp_path):
    def run(rows, *flags):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return CliRunner().invoke(main, ["score", "--dataset", str(path), *flags])

    return run


def rewards(result):
    assert result.exit_code == 0, result.output
    return [row["reward"] for row in json.loads(result.stdout)["rows"]]


def test_prints_each_rows_reward_and_the_mean(score):
    row = {"problem": "What is 2 + 2?", "solution": "4"}
    rows = [row | {"completion": "4"}, row | {"completion": "4", "truncated": True}]
    assert json.loads(score(rows, "--reward", "accuracy@2", "--json").stdout) == {
        "reward_mean": 1.0,
        "rows": [
            {"reward": 2.0, "rewards": {"accuracy": 1.0}},
            {"reward": 0.0, "rewards": {"accuracy": 0.0}},
        ],
    }


def test_reads_a_runs_completions_and_sees_that_the_template_opened_the_block(score):
    row = {"step": 1, "prompt": "Add.\nassistant\n<think>\n", "gold": "4", "truncated": False}
    row |= {"extracted": None, "reward": 9, "rewards": {}, "advantage": 0}
    rows = [row | {"completion": text} for text in (r"Hm.</think>\boxed{4}", r"\boxed{4}")]
    assert rewards(score(rows, "--reasoning-rewards", "--json")) == pytest.approx([1.2, 0.05])


def test_rows_need_no_prompt_and_may_hold_messages(score):
    rows = [
        {"answer": "Twice 2.\n#### 4", "completion": [{"role": "assistant", "content": "A: 4"}]},
        {"answer": 4, "completion": ""},
        {"completion": "4"},
    ]
    assert rewards(score(rows, "--json")) == [1, 0, None]


def test_a_function_sees_the_columns_and_its_failure_is_listed(score, tmp_path):
    (tmp_path / "mine.py").write_text("def per(size, **_):\n    return [1 / s for s in size]\n")
    flags = ("--reward", f"{tmp_path}/mine.py:per", "--json")
    result = score([{"completion": "a", "size": size} for size in (4, 0)], *flags)
    assert rewards(result) == [0.25, None]
    assert "line 2: ZeroDivisionError" in json.loads(result.stdout)["rows"][1]["failures"]["per"]
    assert score([{"completion": "a", "size": 0}], *flags).exit_code == 1


@pytest.mark.parametrize(
    "bad", [{}, {"completion": "4", "truncated": "perhaps"}, {"completion": "4", "answer": "$$"}]
)
def test_a_bad_row_is_named_or_skipped(score, bad):
    rows = [{"answer": "4", "completion": "4"}, {"answer": "4"} | bad]
    result = score(rows)
    assert result.exit_code == 2
    assert "line 2" in result.stderr and "--skip-bad-rows" in result.stderr
    assert rewards(score(rows, "--skip-bad-rows", "--json")) == [1]


def test_the_table_shows_an_answer_as_text(score):
    result = score([{"answer": "4", "completion": "Answer: [/b]\x1b[2J or 5"}])
    assert r"[/b]\x1b[2J" in result.stdout


@pytest.mark.parametrize("header", ["Completion", " COMPLETION"])
def test_headers_may_be_spelt_in_any_case(score, header):
    rows = [{"Answer": "4", header: "4", "Truncated": cut} for cut in (False, True)]
    assert rewards(score(rows, "--json")) == [1, 0]


def test_two_spellings_of_completion_are_refused(score):
    assert "rename" in score([{"answer": "4", "Completion": "4", "COMPLETION": "5"}]).stderr


def test_a_function_gets_the_prompt_as_written_and_a_failure_names_its_own_row(score, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def compiles(prompts, completions):\n"
        "    return [bool(compile(p + c, '', 'exec')) for p, c in zip(prompts, completions)]\n"
    )
    stub = {"prompt": 'def twice(n):\n    """Doubles n."""\n'}
    rows = [stub | {"completion": text} for text in ("    return 2 * n", "    pass", "    )")]
    result = score(rows, "--reward", f"{tmp_path}/mine.py:compiles", "--json")
    assert rewards(result) == [1, 1, None]
    assert "rows.jsonl line 3: SyntaxError" in result.stderr


def test_a_target_that_the_prompt_states_is_graded_only_on_request(score):
    rows = [{"prompt": "Use 3, 5 and 8 once each to make 23.", "target": 23, "completion": "23"}]
    result = score(rows)
    assert result.exit_code == 2 and "--reward" in result.stderr
    assert rewards(score(rows, "--reward", "accuracy", "--json")) == [1]
