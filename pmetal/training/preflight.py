"""Everything that can be checked before the weights are loaded."""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pmetal.config.commands import InputSettings
from pmetal.data.dataset import Dataset
from pmetal.errors import InputError
from pmetal.models import hub, vision
from pmetal.models.chat import Chat
from pmetal.models.loading import load_policy
from pmetal.models.policy import Policy
from pmetal.models.vocabulary import load_tokenizer
from pmetal.records import Problem
from pmetal.rewards.scorer import Scorer

if TYPE_CHECKING:
    from pmetal.models.vision.processors import Processor

logger = logging.getLogger(__name__)

_MEASURED = 256  # prompts: the longest by their text, and as many spread over the dataset


@dataclass(frozen=True)
class ModelFiles:
    """A model whose configuration and tokenizer are at hand, and whose weights may not be."""

    settings: InputSettings
    folder: Path
    chat: Chat
    processor: "Processor | None" = None  # of images, with --vlm

    @classmethod
    def find(cls, settings: InputSettings) -> "ModelFiles":
        if settings.vlm:
            vision.require_extra()
        trust = settings.trust_remote_code
        folder = hub.locate(settings.model, weights=False, trust_remote_code=trust)
        if not settings.vlm:
            return cls(settings, folder, Chat.load(folder, settings, trust))
        from pmetal.models.vision.chat import VisionChat
        from pmetal.models.vision.processors import load_processor

        processor = load_processor(folder, settings.model, settings.max_image_size)
        chat = VisionChat(folder, load_tokenizer(folder, trust), settings, processor)
        return cls(settings, folder, chat, processor)

    def load(self, quantise: bool = False) -> Policy:
        if self.processor is None:
            return load_policy(self._with_weights(), self.settings, quantise)
        from pmetal.models.vision.loading import load_vision_policy

        return load_vision_policy(self._with_weights(), self.settings, self.processor, quantise)

    def fingerprint(self) -> str:
        """Of the configuration, and of each weight file's size and 64 samples of its content."""
        folder = self._with_weights()
        digest = hashlib.sha256(json.dumps(hub.read_config(folder), sort_keys=True).encode())
        for path in hub.weight_files(folder):
            size = path.stat().st_size
            with path.open("rb") as file:
                for part in range(64):
                    file.seek(size * part // 64)
                    digest.update(str(size).encode() + file.read(4096))
        return digest.hexdigest()[:16]

    def _with_weights(self) -> Path:
        return hub.locate(self.settings.model, trust_remote_code=self.settings.trust_remote_code)


def usable_rows(dataset: Dataset, model: ModelFiles, scorer: Scorer | None) -> Dataset:
    """Refuses what the user has to mend, and leaves out what may be skipped."""
    settings, chat = model.settings, model.chat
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


def prompt_size(problem: Problem) -> int:
    """A cheap stand-in for a prompt's tokens, for finding the longest without tokenising all."""
    return len(str(problem.prompt)) + 1000 * len(problem.images)


def spread(problems: Sequence[Problem]) -> Sequence[Problem]:
    return problems[:: max(1, len(problems) // _MEASURED)]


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
