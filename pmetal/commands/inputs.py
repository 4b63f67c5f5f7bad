"""Reads a command's rows, and checks them against the model before its weights are loaded."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from pmetal.config.commands import InputSettings
from pmetal.config.sections import DataSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer

logger = logging.getLogger(__name__)

_MEASURED = 256  # prompts: the longest by their text, and as many spread over the dataset


def read_rows(settings: InputSettings, **options: Any) -> Dataset:
    is_raw = settings.chat_template == "none"
    return load_dataset(settings.section(DataSettings), is_raw=is_raw, **options)


def has_gold(problems: Sequence[Problem]) -> bool:
    return any(problem.gold is not None for problem in problems)


def usable_rows(
    dataset: Dataset, settings: InputSettings, chat: Chat, scorer: Scorer | None
) -> Dataset:
    """Refuses what the user has to mend, and leaves out what may be skipped."""
    pictured = next((problem for problem in dataset.problems if problem.images), None)
    if pictured and not settings.vlm:
        raise InputError(f"{pictured.origin} has an image. Add --vlm, with a vision model.")
    if pictured:
        dataset = _with_readable_images(dataset, settings.skip_bad_rows)
    chat.check(dataset.problems)
    if long := chat.too_long(dataset.problems, settings.max_seq_len):
        logger.warning(
            "Skipping %d of %d rows whose prompts are over --max-seq-len %d. The first is %s.",
            *(len(long), len(dataset.problems), settings.max_seq_len),
            dataset.problems[long[0]].origin,
        )
        remedy = "Raise --max-seq-len" + (", or lower --max-image-size." if pictured else ".")
        dataset = _without(dataset, long, remedy)
    if scorer and (ungradable := scorer.check(dataset.problems, settings.skip_bad_rows)):
        dataset = _without(dataset, ungradable, "Check --response-column.")
    return dataset


def warn_of_overlap(training: Sequence[Problem], held_out: Sequence[Problem]) -> None:
    def identity(problem: Problem) -> tuple[str, tuple[object, ...]]:
        return " ".join(str(problem.prompt).split()), problem.images

    unseen = set(map(identity, held_out))
    if seen := len(unseen.intersection(map(identity, training))):
        logger.warning(
            "%d of %d evaluation problems are training problems too, so evaluation will flatter "
            "the model. Give --eval-dataset rows of its own.",
            *(seen, len(unseen)),
        )


def likely_longest(problems: Sequence[Problem], size: Callable[[Problem], float]) -> list[Problem]:
    return sorted(problems, key=size, reverse=True)[:_MEASURED]


def longest_prompt(chat: Chat, problems: Sequence[Problem]) -> int:
    """In tokens. Only the prompts with the most characters and images are tokenised."""
    longest = likely_longest(problems, lambda p: len(str(p.prompt)) + 1000 * len(p.images))
    return max(chat.lengths(longest))


def preview_rows(chat: Chat, problems: Sequence[Problem]) -> tuple[str, list[int]]:
    """The first prompt, and the lengths of some that are spread over the dataset."""
    spread = problems[:: max(1, len(problems) // _MEASURED)]
    return chat.render(problems[0]).text, chat.lengths(spread)


def _with_readable_images(dataset: Dataset, skip: bool) -> Dataset:
    from pmetal.data.images import image_faults

    if not (faults := image_faults(dataset.problems)):
        return dataset
    first = f"{dataset.problems[min(faults)].origin}: {faults[min(faults)]}"
    if not skip:
        raise InputError(f"{first} Or give --skip-bad-rows, which would skip {len(faults)}.")
    logger.warning("Rows skipped for a bad image: %d. The first is %s", len(faults), first)
    return _without(dataset, faults, first)


def _without(dataset: Dataset, indices: Collection[int], remedy: str) -> Dataset:
    dropped = set(indices)
    problems = tuple(p for index, p in enumerate(dataset.problems) if index not in dropped)
    if not problems:
        raise InputError(f"No row of {dataset.name} is left to use. {remedy}")
    content = f"{dataset.fingerprint} without {sorted(dropped)}".encode()
    fingerprint = hashlib.sha256(content).hexdigest()[:16]
    skipped = dataset.skipped + len(dropped)
    return replace(dataset, problems=problems, fingerprint=fingerprint, skipped=skipped)
