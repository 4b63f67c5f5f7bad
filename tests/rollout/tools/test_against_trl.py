"""What is written for TRL gives the tokens, masks, messages, rewards and metrics that TRL does."""

import json
from pathlib import Path

import pytest

from pmetal.rollout.metrics import group_metrics
from tests.oracles import trl_tool_cases as cases
from tests.rollout.tools.scripted_episodes import play

RECORDED = json.loads(Path(cases.__file__).with_name("trl_tools.json").read_text())


@pytest.fixture(scope="module")
def groups():
    played = play(
        cases.next_turn,
        cases.ROWS,
        group_size=2,
        tools=[cases.multiply, cases.weather],
        environment_factory=cases.Counter,
        reward=cases.seen,
        max_completion_length=cases.MAX_TOKENS,
        max_turns=cases.MAX_ITERATIONS + 1,
        tool_workers=2,
    )
    return dict(zip(cases.SCRIPTS, played, strict=True))


@pytest.mark.parametrize("name", cases.SCRIPTS)
def test_an_episode_is_the_same(groups, name):
    scored, recorded = groups[name], RECORDED["episodes"][name]
    assert scored.group.prompt.text == recorded["prompt"]
    for completion, score in zip(scored.group.completions, scored.scores, strict=True):
        assert json.loads(score.extra["seen"]) == json.loads(recorded["seen"])
        assert score.terms == recorded["rewards"]
        mask, whole = "", scored.group.prompt.ids + tuple(completion.ids_with_results)
        for turn in completion.turns:
            assert whole[: len(turn.context) + len(turn.ids)] == turn.context + turn.ids
            mask = mask.ljust(len(turn.context) - len(scored.group.prompt.ids), "0")
            mask += "1" * len(turn.ids)
        assert mask == recorded["mask"]


def test_the_metrics_are_the_same(groups):
    metrics = group_metrics(list(groups.values()))
    assert {name: metrics[name] for name in RECORDED["metrics"]} == pytest.approx(
        RECORDED["metrics"]
    )
