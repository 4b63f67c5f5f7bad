"""`pmetal score`: runs the rewards on completions from a file, without loading a policy."""

import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pmetal.commands.call_reader import read_calls_as
from pmetal.config.commands import ScoreSettings
from pmetal.config.sections import DataSettings, RewardSettings
from pmetal.data import conversation
from pmetal.data.cells import cell_text
from pmetal.data.columns import plain_name, unpacked
from pmetal.data.row_view import SourceRow
from pmetal.data.rows import BadRow, ColumnFlags, Row
from pmetal.data.shapes import Recogniser
from pmetal.data.sources import open_source
from pmetal.errors import InputError, RunError
from pmetal.records import Completion, Group, Problem, Prompt, Score, Turn
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from pmetal.rewards.tasks.catalogue import row_view
from pmetal.rewards.tasks.json_match import GoldValue

logger = logging.getLogger(__name__)

_LARGEST_GROUP = 16
_COMPLETION_COLUMNS = ("completion", "completion_ids", "truncated")
_LOGGED_COLUMNS = {"extracted", "reward", "rewards", "advantage"}  # a run adds these to its log
_OPENS_THINKING = re.compile(r"<think(?:ing)?>\s*\Z")


@dataclass(frozen=True, slots=True)
class ScoredRow:
    origin: str
    gold: str | None
    score: Score


def score_saved(settings: ScoreSettings) -> list[ScoredRow]:
    """Scores each row, in order. Consecutive rows with the same problem form one group."""
    rows = list(_read(settings))
    has_gold = any(problem.gold is not None for problem, _ in rows)
    if not rows:
        raise InputError("The dataset has no rows to score. Check --dataset and --split.")
    rewards = choose_rewards(
        settings.section(RewardSettings), has_gold=has_gold, reasoning=settings.reasoning_rewards
    )
    with Scorer(rewards) as scorer:
        if any(isinstance(p.reference, GoldValue) and p.reference.is_calls for p, _ in rows):
            read_calls_as(None, scorer)
        skipped = set(scorer.check([problem for problem, _ in rows], settings.skip_bad_rows))
        rows = [row for index, row in enumerate(rows) if index not in skipped]
        if not rows:
            raise InputError("No row is left to score. The warning above says why.")
        pending = (scorer.submit(group, 1, 1, origins) for group, origins in _groups(rows))
        scores = []
        # Groups are submitted in batches, or an async function would get the whole file at once.
        while futures := list(itertools.islice(pending, 16)):
            scores += [score for future in futures for score in future.result().scores]
    if scores and all(score.failures for score in scores):
        name, failure = next(iter(scores[0].failures.items()))
        raise RunError(f"No row could be scored. Reward {name} failed on {failure}. Fix that.")
    return [ScoredRow(p.origin, p.gold, s) for (p, _), s in zip(rows, scores, strict=True)]


def _read(settings: ScoreSettings) -> Iterator[tuple[Problem, Completion]]:
    recogniser = Recogniser(ColumnFlags(settings.prompt_column, settings.response_column))
    view, faults = row_view(settings.section(RewardSettings)), []
    for origin, row, locate in open_source(settings.section(DataSettings)).entries:
        try:
            if isinstance(row, BadRow):
                raise row
            headers = _completion_headers(row)
            logged = _LOGGED_COLUMNS if row.keys() >= _LOGGED_COLUMNS else ()
            dropped = {*headers.values(), *logged}
            columns = {name: value for name, value in row.items() if name not in dropped}
            problem = view(SourceRow(columns, origin, locate, recogniser, needs_prompt=False))
            yield problem, _completion({name: row[at] for name, at in headers.items()})
        except BadRow as fault:
            if not settings.skip_bad_rows:
                raise InputError(f"{origin}: {fault}. Fix it, or give --skip-bad-rows.") from None
            faults.append(f"{origin}: {fault}")
    if faults:
        logger.warning("Bad rows skipped: %d. The first is %s.", len(faults), faults[0])


def _completion_headers(row: Row) -> dict[str, str]:
    """Finds how the row spells each column that describes the completion, such as `Completion`."""
    headers = {}
    for name in _COMPLETION_COLUMNS:
        alike = [name] if name in row else [h for h in row if plain_name(h) == plain_name(name)]
        if len(alike) > 1:
            raise BadRow(f"the columns {alike!r} could each be {name!r}; rename all but one")
        if alike:
            headers[name] = alike[0]
    return headers


def _completion(row: Row) -> Completion:
    value = row.get("completion")
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = conversation.text_of(conversation.read_messages(value)[-1]["content"])
    text = value if isinstance(value, str) else cell_text(value)
    if text is None:
        raise BadRow("there is no text in a column named 'completion'")
    ids: Any = unpacked(row.get("completion_ids")) or []
    if not isinstance(ids, list) or not all(isinstance(token, int) for token in ids):
        raise BadRow("'completion_ids' is not a list of token ids")
    truncated = str(row.get("truncated") or False).lower()  # a table stores it as text
    if truncated not in ("true", "1", "false", "0"):
        raise BadRow(f"'truncated' is {row['truncated']!r:.40}, not true or false")
    return Completion((Turn((), tuple(ids), ()),), text, truncated in ("true", "1"))


def _groups(rows: list[tuple[Problem, Completion]]) -> Iterator[tuple[Group, list[str]]]:
    """Yields each group, with the origin of each of its completions."""
    for _, alike in itertools.groupby(rows, key=lambda row: row[0].columns):
        while members := list(itertools.islice(alike, _LARGEST_GROUP)):
            problem = members[0][0]
            last = problem.messages[-1]
            is_continued = isinstance(problem.prompt, str) or last["role"] == "assistant"
            text = conversation.text_of(last["content"]) if is_continued else ""
            prompt = Prompt((), text, opens_thinking=bool(_OPENS_THINKING.search(text)))
            group = Group(problem, prompt, tuple(completion for _, completion in members))
            yield group, [member.origin for member, _ in members]
