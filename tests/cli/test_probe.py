import json

import pytest

from tests.cli.commands import invoke, result_of
from tests.training import runs


def flags(folder, **given):
    return ["probe", *runs.flags(folder, **{"max_completion_length": 1} | given)[1:]]


def marks(*by_problem):
    async def score(group, step):
        return by_problem[group.draw.index % len(by_problem)]

    return score


@pytest.fixture(autouse=True)
def never_cut_off(monkeypatch):
    monkeypatch.setattr("pmetal.evaluation.probe._MANY_TRUNCATED", 1)


def test_it_describes_the_groups_keeps_those_that_vary_and_writes_no_run(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, marks([0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0]))
    rows = [{"problem": f"é {n} ", "solution": n, "tags": [n, None]} for n in range(6)]
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    (tmp_path / "rows.jsonl").write_text("".join(lines))
    kept = tmp_path / "kept.jsonl"
    result = result_of(*flags(tmp_path, prompts_per_step=4, dapo=True), "--keep", kept)

    assert (result["problems"], result["mean_reward"] < 1 / 3) == (6, True)  # with DAPO's penalty
    assert (result["mean_score"], result["zero_variance"]) == pytest.approx((1 / 3, 1 / 3))
    assert result["pass_rates"] == [{"rate": rate, "problems": 2} for rate in (0, 0.25, 0.75)]
    assert result["advice"][0].startswith("Go ahead") and result["estimated_seconds"] > 0
    assert kept.read_text() == "".join(lines[n] for n in (1, 2, 4, 5))
    assert not (tmp_path / "run").exists()

    assert "exists" in invoke(*flags(tmp_path), "--keep", kept, status=2).stderr


@pytest.mark.parametrize(
    ("scores", "said", "flag"),
    [
        ([[0] * 4] * 6 + [[0, 0, 0, 1]], "too hard", "--num-generations"),
        ([[1] * 4] * 6 + [[0, 1, 1, 1]], "too easy", "--dataset"),
        ([[0.5] * 4], "never varies", "--reward"),
        ([[0] * 4, [1] * 4], "within a group", "--temperature"),
        ([[0] * 4, [0, 1, 0, 1]], "Go ahead", "--dapo"),
    ],
)
def test_each_piece_of_advice_names_its_flag(tmp_path, monkeypatch, scores, said, flag):
    runs.use_reward(monkeypatch, marks(*scores))
    last = invoke(*flags(tmp_path)).stdout.splitlines()[-1]
    assert said in last and flag in last


def test_a_short_limit_is_named_first(tmp_path, monkeypatch):
    monkeypatch.undo()
    runs.use_reward(monkeypatch, marks([0] * 4))
    result = result_of(*flags(tmp_path), "--problems", 2)
    assert result["problems"] == 2 and result["truncated"] > 0.5
    assert "--max-completion-length" in result["advice"][0]


def test_a_reward_that_varies_beside_accuracy_counts(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, runs.first)
    assert result_of(*flags(tmp_path), "--reward", "accuracy")["zero_variance"] == 0


def test_it_does_not_advise_a_flag_that_was_given(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, marks([0] * 4, [0, 1, 0, 1]))
    [advice] = result_of(*flags(tmp_path, curriculum=True))["advice"]
    assert advice.startswith("Go ahead") and "--curriculum" not in advice
