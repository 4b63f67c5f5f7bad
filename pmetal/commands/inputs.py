"""Reads a command's rows, and checks them against the model before its weights are loaded."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from pmetal.commands.call_reader import read_calls_as
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import InputSettings
from pmetal.config.sections import DataSettings, RewardSettings
from pmetal.data.dataset import Dataset, load_dataset
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer
from pmetal.rewards.tasks.catalogue import row_view

logger = logging.getLogger(__name__)

_MEASURED = 256  # prompts: the longest by their text, and as many spread over the dataset


def read_rows(settings: InputSettings, **options: Any) -> Dataset:
    view = row_view(settings.section(RewardSettings))
    return load_dataset(settings.section(DataSettings), view=view, **options)


def has_gold(problems: Sequence[Problem]) -> bool:
    return any(problem.gold is not None for problem in problems)


def usable_rows(
    dataset: Dataset, settings: InputSettings, chat: Chat, scorer: Scorer | None
) -> Dataset:
    """Leaves out the rows that may be skipped, and refuses those that the user has to fix."""
    with_image = next((problem for problem in dataset.problems if problem.images), None)
    if with_image and not settings.vlm:
        raise InputError(f"{with_image.origin} has an image. Add --vlm, with a vision model.")
    if with_image:
        dataset = _with_readable_images(dataset, settings.skip_bad_rows)
    chat.check(dataset.problems)
    limit = chat.settings.max_seq_len
    if long := chat.too_long(dataset.problems, limit):
        if limit < settings.max_seq_len:
            over, remedy = (
                f"fill the model's context of {limit + 1} tokens",
                "Choose another --model",
            )
        else:
            over, remedy = f"are over --max-seq-len {limit}", "Raise --max-seq-len"
        logger.warning(
            "Skipping %d of %d rows whose prompts %s. The first is %s.",
            *(len(long), len(dataset.problems), over, dataset.problems[long[0]].origin),
        )
        remedy += ", or lower --max-image-size" if with_image else ""
        dataset = without(dataset, long, f"The prompts {over}. {remedy}.")
    if scorer:
        read_calls_as(chat, scorer)
    if scorer and (ungradable := scorer.check(dataset.problems, settings.skip_bad_rows)):
        dataset = without(dataset, ungradable, "Check --response-column.")
    return dataset


def completion_room(model: ModelFiles, prompt_tokens: int, limit: int) -> int:
    """The most tokens that any completion can have. Says so if the context cuts some shorter."""
    if model.context_length and prompt_tokens + limit > model.context_length:
        logger.warning(
            "The model's context holds %d tokens, so a completion of the longest prompt is cut off "
            "at %d tokens, and not at --max-completion-length %d.",
            *(model.context_length, model.context_length - prompt_tokens, limit),
        )
    return min(limit, model.context_length or limit)


def likely_longest(problems: Sequence[Problem], size: Callable[[Problem], float]) -> list[Problem]:
    return sorted(problems, key=size, reverse=True)[:_MEASURED]


def longest_prompt(chat: Chat, problems: Sequence[Problem]) -> int:
    """In tokens. Only the prompts with the most characters and images are tokenised."""
    longest = likely_longest(
        problems, lambda p: len(str((p.messages, p.tools))) + 1000 * len(p.images)
    )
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
    return without(dataset, faults, first)


def without(dataset: Dataset, indices: Collection[int], remedy: str) -> Dataset:
    """Counts the rows at `indices` as skipped. `remedy` is for when that leaves none."""
    dropped = set(indices)
    problems = tuple(p for index, p in enumerate(dataset.problems) if index not in dropped)
    if not problems:
        raise InputError(f"No row of {dataset.name} is left to use. {remedy}")
    content = repr([dataset.fingerprint, sorted(dropped)]).encode()
    fingerprint = hashlib.sha256(content).hexdigest()[:16]
    skipped = dataset.skipped + len(dropped)
    return replace(dataset, problems=problems, fingerprint=fingerprint, skipped=skipped)
