from collections import Counter, defaultdict

import pytest

from pmetal.checkpoints.store import load_checkpoint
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


def by_draw(folder):
    groups = defaultdict(list)
    for line in runs.lines(folder, name="completions.jsonl"):
        groups[line["step"], line["prompt"]].append(line["completion"])
    return list(groups.values())


@pytest.mark.usefixtures("on_cpu")
def test_only_a_first_half_that_varies_gets_the_second_half_that_it_would_have_had(
    tmp_path, monkeypatch
):
    async def first_of_every_other_problem(group, step):
        return [n == 0 and group.draw.index % 2 for n in range(len(group.completions))]

    runs.use_reward(monkeypatch, first_of_every_other_problem)
    given = {"num_generations": 8, "prompts_per_step": 7, "max_steps": 1}
    runs.start(tmp_path / "plain", **given)
    runs.start(tmp_path / "halved", **given, curriculum=True)
    plain, halved = by_draw(tmp_path / "plain"), by_draw(tmp_path / "halved")
    assert sorted(map(len, halved)) == [4, 4, 4, 4, 8, 8, 8]
    assert halved == [whole[: len(part)] for whole, part in zip(plain, halved, strict=True)]
    assert runs.lines(tmp_path / "halved", "step")[0]["curriculum/half_groups"] == 4 / 7
    first_draws = load_checkpoint(tmp_path / "halved/run").state.trainer.first_draws
    assert {one.score for one in first_draws} == {0, 1 / 4}  # the verdict reads first halves


def test_a_problem_whose_last_group_varied_gets_a_whole_group_at_once(tmp_path, monkeypatch):
    sizes = []

    async def first(group, step):
        sizes.append(len(group.completions))
        return await runs.first(group, step)

    runs.use_reward(monkeypatch, first)
    runs.start(tmp_path, curriculum=True, num_generations=8, prompts_per_step=7, max_steps=2)
    assert sorted(sizes) == [4] * 7 + [8] * 14


def test_it_says_when_no_problem_comes_again(tmp_path, drawn, caplog):
    runs.start(tmp_path / "whole", **QUICK | {"max_steps": 2}, dry_run=True)
    assert "--curriculum has no effect" in caplog.text


@pytest.mark.parametrize(
    ("accuracy", "dynamic_sampling"), [("accuracy", False), ("accuracy@0", True)]
)
def test_a_group_goes_on_if_a_reward_beside_accuracy_varies(
    tmp_path, monkeypatch, accuracy, dynamic_sampling
):
    runs.use_reward(monkeypatch, runs.first)
    given = {"num_generations": 8, "max_steps": 1, "dynamic_sampling": dynamic_sampling}
    runs.start(tmp_path, **QUICK | given, reward=[accuracy, runs.TOY + "low_ids"])
    [step] = runs.lines(tmp_path, "step")
    assert step["curriculum/half_groups"] == step["curriculum/waiting"] == 0
