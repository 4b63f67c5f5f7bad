"""Builds groups from text, and scores them."""

from pmetal.config.sections import RewardSettings
from pmetal.records import Completion, Group, Problem, Prompt, Turn
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer

ORIGIN = "rows.jsonl line 7"


def completion(text, **fields):
    ids = tuple(text.encode())
    return Completion((Turn((), ids, (0.0,) * len(ids)),), text, **fields)


def group(*texts, prompt="Solve it.", gold=None, opens_thinking=False, columns=None, **fields):
    return Group(
        Problem(prompt, gold, ORIGIN, columns or {}),
        Prompt((), "", opens_thinking),
        tuple(completion(text, **fields) for text in texts),
    )


def scorer_of(*rewards, **settings):
    settings = RewardSettings(reward=list(rewards), **settings)
    return Scorer(choose_rewards(settings, has_gold="accuracy" in rewards))


def scores(scorer, scored_group):
    return scorer.submit(scored_group, 1, 1).result(120).scores


def totals(scorer, scored_group):
    return [score.total for score in scores(scorer, scored_group)]
