"""Runs `pmetal score` and `pmetal grpo --dry-run` on rows, as a user would."""

from pmetal.commands.score import score_saved
from pmetal.config.commands import ScoreSettings
from tests.cli.commands import result_of
from tests.tiny import checkpoint


def scored(reward, rows, **settings):
    dataset = rows if isinstance(rows, list) else str(rows)
    return [
        r.score for r in score_saved(ScoreSettings(dataset=dataset, reward=[reward], **settings))
    ]


def rewards(reward, row, replies, **settings):
    """Each reply's reward, by its text."""
    scores = scored(reward, [row | {"completion": reply} for reply in replies], **settings)
    return {reply: score.total for reply, score in zip(replies, scores, strict=True)}


def assert_rewards(reward, row, wanted, **settings):
    assert rewards(reward, row, list(wanted), **settings) == wanted


def dry_run(dataset, *flags, command="grpo"):
    output = dataset.parent / "dry"
    return result_of(command, "-m", checkpoint(), "-d", dataset, "-o", output, "--dry-run", *flags)
