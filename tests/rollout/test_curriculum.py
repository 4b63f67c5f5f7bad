from collections import Counter

import pytest

from tests.training import runs

QUICK = {"max_completion_length": 1, "num_generations": 2, "curriculum": True, "max_steps": 16}


@pytest.fixture
def drawn(tmp_path, monkeypatch):
    """Of every three problems, one is always solved, one never, and one half of the time."""
    indices = []

    async def by_difficulty(group, step):
        indices.append(group.draw.index)
        return [(1, 1), (0, 0), (0, 1)][group.draw.index % 3]

    runs.use_reward(monkeypatch, by_difficulty)
    for folder in (tmp_path / "whole", tmp_path / "parts"):
        folder.mkdir()
        runs.write_rows(folder / "rows.jsonl", 6)
    return indices


@pytest.mark.usefixtures("on_cpu")
def test_samples_go_where_rewards_vary_and_a_resumed_run_is_the_same(tmp_path, drawn):
    runs.start(tmp_path / "whole", **QUICK)
    whole = list(drawn)
    assert sorted(whole[:6]) == list(range(6))
    later = Counter(index % 3 for index in whole[6:])
    assert later[2] > 0.75 * later.total() and later[1] >= later[0] > 0
    assert set(whole[6:]) == set(range(6))  # none is shut out

    drawn.clear()
    runs.start(tmp_path / "parts", **QUICK | {"max_steps": 5})
    runs.resume(tmp_path / "parts", max_steps=16)
    assert drawn == whole and runs.result(tmp_path / "parts") == runs.result(tmp_path / "whole")


def test_it_says_when_no_problem_comes_again(tmp_path, drawn, caplog):
    runs.start(tmp_path / "whole", **QUICK | {"max_steps": 2}, dry_run=True)
    assert "--curriculum has no effect" in caplog.text
